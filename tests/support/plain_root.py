"""A pytest plug-in. Without it pytest imports the root's __init__.py by its folder's name, which may have a hyphen."""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path, parent):
    return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None

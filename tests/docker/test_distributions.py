"""What the wheel and the sdist hold. They are built without a compiler: test_image.py builds the native code."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from support.tools import ROOT

STRAY = ("build/__init__.py", "out/__init__.py", "out/model/__init__.py")
NOT_SHIPPED = ("benchmarks/", "build/", "out/", "tests/")


def build(clone, kind):
    command = [sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "--outdir", clone.parent / kind, clone]
    done = subprocess.run(command, env=os.environ | {"CC": "false", "CXX": "false"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (built,) = (clone.parent / kind).iterdir()
    return built


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A used one, under a name that no package can have, and with a new folder of the package."""
    folder = tmp_path_factory.mktemp("clone") / "weight-cast"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*.so", "build", "dist", "out")
    shutil.copytree(ROOT, folder, ignore=ignored)
    for name in (*STRAY, "new/__init__.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def test_the_wheel_holds_the_package_and_nothing_else(clone):
    build(clone, "wheel").unlink()
    (earlier,) = clone.glob("build/lib*/weightcast")
    (earlier / "moved.py").touch()
    with zipfile.ZipFile(build(clone, "wheel")) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    in_packages = (path for path in clone.rglob("*.py") if path.with_name("__init__.py").exists())
    modules = {path.relative_to(clone).as_posix() for path in in_packages} - {"setup.py"}
    data = {"py.typed", "calibration/texts/builtin.jsonl", "calibration/texts/held_out.txt"}
    assert names == {f"weightcast/{name}" for name in modules | data if not name.startswith(NOT_SHIPPED)}


def test_the_sdist_holds_the_native_sources_and_no_leftovers(clone):
    with tarfile.open(build(clone, "sdist")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    native = {"tensors/native/cast.c", "engines/cpp/include/weightcast/engine.h"}
    assert {"setup.py", "__init__.py", "py.typed", *native} <= names
    assert not [name for name in names if name.startswith(NOT_SHIPPED)]

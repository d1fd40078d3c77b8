"""Users name these in --allow. A release may add codes, and may never rename one."""

import subprocess
from pathlib import Path

import pytest

from support.tools import ROOT

PINNED = Path(__file__).with_name("warning-codes.txt").read_text().split()


def test_each_pinned_code_is_still_given_and_documented():
    listed = subprocess.run(["git", "ls-files", "*.py", ":!tests"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        pytest.skip("this is no git checkout")
    source = "".join((ROOT / name).read_text(encoding="utf-8") for name in listed.stdout.split())
    manual = next((ROOT / "docs").rglob("warnings.md")).read_text(encoding="utf-8")
    assert not [code for code in PINNED if f'"{code}"' not in source or f"`{code}`" not in manual]

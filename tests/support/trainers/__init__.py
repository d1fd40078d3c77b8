"""Checkpoints that trainers' own libraries write, from tiny models, on the CPU.

Each module here has a `write(out)` that saves every form of one trainer, and runs in a process of its own. Beside the
forms, `out/base/CASE` is the Hugging Face folder of each model that they were made from.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..tools import ROOT, lasting_folder

LIBRARIES = ROOT / ".tools" / "trainers"
LIGHT = ("fsdp", "zero")
"""The others are left to scripts/test-trainers."""


@functools.cache
def saved_by(trainer):
    """The folder that a module of this package has written. Copy a checkpoint before changing it."""
    if trainer not in LIGHT and not os.environ.get("WEIGHTCAST_ALL_TRAINERS"):
        pytest.skip("this trainer is slow to import: run scripts/test-trainers")
    if not (LIBRARIES / "installed").exists():
        raise RuntimeError("The trainers are missing. Run scripts/install-trainers.")
    out = _root() / trainer
    if not (out / "done").exists():
        shutil.rmtree(out, ignore_errors=True)
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        subprocess.run([sys.executable, "-m", __name__, trainer, out], env=environment, check=True, timeout=900)
    return out


@functools.cache
def _root():
    """WEIGHTCAST_TRAINER_FIXTURES names a folder in which to keep the checkpoints between runs."""
    if kept := os.environ.get("WEIGHTCAST_TRAINER_FIXTURES"):
        return Path(kept)
    return lasting_folder()

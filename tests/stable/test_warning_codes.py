"""Users name these in --allow. A release may add a code, or drop one that it no longer raises, but never rename one."""

import ast
import re
from pathlib import Path

from support.cli import run
from support.models import tiny
from support.tools import ROOT

PINNED = set(Path(__file__).with_name("warning-codes.txt").read_text().split())
OF_VERIFY = {"known-limit", "other"}
MAKERS = ("Coded", "statement.warn")


def raised_codes():
    """The first argument of each `Coded(...)` and `statement.warn(...)`, be it a literal or a module's constant."""
    packages = (init.parent for init in ROOT.glob("*/__init__.py") if init.parent.name != "benchmarks")
    for path in (path for package in packages for path in package.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)) if any(f"{maker}(" in source for maker in MAKERS) else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func) in MAKERS:
                code = node.args[0]
                if isinstance(code, ast.Constant):
                    yield code.value
                elif isinstance(code, ast.Name):
                    yield from re.findall(rf'^{code.id} = "([\w-]+)"', source, re.MULTILINE)


def test_the_codes_that_are_raised_are_those_that_are_pinned_and_documented():
    manual = (ROOT / "docs" / "reference" / "warnings.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| (`[^|]+)\|", manual.partition("\n### ")[2], re.MULTILINE))
    assert set(raised_codes()) - OF_VERIFY == PINNED
    assert set(re.findall(r"`([\w-]+)`", first_cells)) == PINNED


def test_a_code_that_was_dropped_may_still_be_allowed(tmp_path):
    assert run("export", "hf", tiny().path, tmp_path / "out", "--strict", "--allow", "files-left-behind").code == 0

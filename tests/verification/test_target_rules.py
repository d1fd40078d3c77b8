"""Each target's rules stand in its own file, and the steps take any tree of parts."""

import re
import sys
from pathlib import Path

import pytest

import weightcast
from support.exports import NAMES, edit_json
from support.models import tiny
from weightcast import verification
from weightcast.app import registry
from weightcast.verification import targets

NEW_TARGET = """
from ..rules import TargetRules

RULES = TargetRules(file_checks=(lambda export, source: ["Its settings are wrong."],))
"""


def export_as(name, folder, target, **options):
    weightcast.export(tiny("gpt-neox").path, folder, target, **options)
    with edit_json(folder / "weightcast.json") as manifest:
        manifest["job"]["target"] = name
    return folder


def test_every_target_has_rules():
    assert [target for target in registry.TARGETS if targets.rules_of(target) is None] == []


def test_no_step_names_a_target():
    quoted = re.compile(rf"\"({'|'.join(registry.TARGETS)})\"|from \.+readers")
    steps = (file for file in Path(verification.__file__).parent.glob("*.py") if "transformers" not in file.name)
    found = [line for file in steps for line in file.read_text().splitlines() if quoted.search(line)]
    assert found == []


def test_one_new_file_gives_a_target_its_rules(tmp_path, monkeypatch):
    out = export_as("novel", tmp_path / "out", "hf")
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules" / "novel.py").write_text(NEW_TARGET)
    monkeypatch.setattr(targets, "__path__", [*targets.__path__, str(tmp_path / "rules")])
    with pytest.raises(weightcast.VerificationError, match="Its settings are wrong") as caught:
        weightcast.verify(out)
    del sys.modules[f"{targets.__name__}.novel"]
    steps = caught.value.report.steps
    assert (steps["structure"].status, steps["values"].status) == ("failed", "passed")


def test_another_packages_target_has_the_rules_of_its_layout(tmp_path):
    report = weightcast.verify(export_as("plug-in", tmp_path / "out", "trtllm"))
    (shortfall,) = report.steps["values"].limits
    assert "gelu" in shortfall.lower()
    assert report.to_dict()["steps"]["values"]["limits"] == report.steps["values"].limits == (shortfall,)


@pytest.mark.parametrize("target", registry.TARGETS)
def test_a_source_of_other_parts_is_a_failure_and_not_a_crash(target, tmp_path):
    out = tmp_path / NAMES.get(target, "out")
    weightcast.export(tiny().path, out, target)
    for case in ("olmo2", "deepseek-v3", "nemotron-h"):
        with pytest.raises(weightcast.VerificationError, match="values"):
            weightcast.verify(out, tiny(case).path)

"""Recipes and manifests of version 1 that use its optional keys: hashes, labels, gates, calibration, several adapters.

The files in version-1-additions/ are never written again. The exports are what `weightcast apply recipe.toml` wrote.
"""

import shutil
from pathlib import Path

import pytest

import weightcast

STORED = Path(__file__).with_name("version-1-additions")
ADAPTERS = {
    "gguf/model.gguf": [],
    "hf-calibrated": [],
    "hf-merged": ["adapter", "second-adapter"],
    "trtllm-lora": ["adapter"],
}


@pytest.mark.parametrize("out", ADAPTERS)
def test_a_stored_export_verifies(out):
    report = weightcast.verify(STORED / out, STORED / "source", lora=[STORED / each for each in ADAPTERS[out]] or None)
    assert [report.steps[step].status for step in ("checksums", "structure", "values")] == ["passed"] * 3


def test_the_stored_recipe_replaces_its_stored_outputs(tmp_path):
    reports = weightcast.apply(shutil.copytree(STORED, tmp_path / "copy") / "recipe.toml")
    assert [(report.status, report.labels) for report in reports] == [("written", {"release": "stored"})] * 4
    assert all(file.sha256 for report in reports for file in report.files)

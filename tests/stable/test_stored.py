"""What users stored keeps opening. The files in version-1/ are never written again: a new format gets a new folder.

`source` is a random Llama saved by transformers, `logits.json` is what transformers computed from it, and the other
folders and files are what `weightcast apply recipe.toml` wrote.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import weightcast
from weightcast.engines.forward import NumpySession
from weightcast.engines.native import NativeSession

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

STORED = Path(__file__).with_name("version-1")
EXPORTS = tomllib.loads((STORED / "recipe.toml").read_text())["export"]
REFERENCE = json.loads((STORED / "logits.json").read_text())


@pytest.mark.parametrize("export", EXPORTS, ids=lambda export: export["out"])
def test_a_stored_export_verifies_and_gives_its_logits(export):
    out = STORED / export["out"]
    report = weightcast.verify(out, STORED / "source")
    assert [report.steps[step].status for step in ("checksums", "structure", "values")] == ["passed"] * 3
    if export["target"] != "onnx":  # verify has run that one in onnxruntime.
        session = NativeSession(out) if export["target"] == "yalm" else NumpySession(weightcast.load(out))
        tolerance = 0.1 if "quant" in export else 1e-4
        np.testing.assert_allclose(session.feed(REFERENCE["ids"])[0], REFERENCE["last"], atol=tolerance)


def test_a_stored_recipe_replaces_its_stored_outputs(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    reports = weightcast.apply(folder / "recipe.toml")
    assert [(report.target, report.status) for report in reports] == [(each["target"], "written") for each in EXPORTS]

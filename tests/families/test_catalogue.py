"""Published configs at full size, in their published quantised form, from sparse files. It is a sweep.

WEIGHTCAST_CATALOGUE names a folder of NAME_config.json, each with any NAME_hf_quant_config.json beside it.
"""

import os
from pathlib import Path

import pytest

import weightcast
from support.catalogue import write_checkpoint
from support.quantized import calibration_file

FOLDER = os.environ.get("WEIGHTCAST_CATALOGUE")
FILES = [file for file in sorted(Path(FOLDER).glob("*_config.json")) if "hf_quant" not in file.name] if FOLDER else []
KNOWN_BY_NAME = ("Kimi-K3", "Nemotron-Super-49B")
"""transformers has neither."""


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name.removesuffix("_config.json"))
def test_its_calibration_and_its_gguf_are_planned(file, tmp_path):
    if any(name in file.name for name in KNOWN_BY_NAME):
        pytest.skip("It is known by name only.")
    (source := tmp_path / "source").mkdir()
    try:
        assert not write_checkpoint(file, source)
        model = weightcast.load(source).as_decoder()
        calibrated = {"quant": "q8_0", "calibrate": calibration_file(), "rounding": "gptq"}
        assert weightcast.export(model, tmp_path / "model.gguf", "gguf", dry_run=True, **calibrated).size
    finally:
        (source / "model.safetensors").unlink(missing_ok=True)

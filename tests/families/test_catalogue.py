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
"""transformers has neither, so they cannot be calibrated by name either."""


@pytest.fixture(scope="module", params=FILES, ids=lambda file: file.name.removesuffix("_config.json"))
def model(request, tmp_path_factory):
    if any(name in request.param.name for name in KNOWN_BY_NAME):
        pytest.skip("It is known by name only.")
    source = tmp_path_factory.mktemp("source")
    try:
        assert not write_checkpoint(request.param, source)
        yield weightcast.load(source).as_decoder()
    finally:
        (source / "model.safetensors").unlink(missing_ok=True)


def assert_planned(model, out, target, **options):
    report = weightcast.export(model, out, target, calibrate=calibration_file(), dry_run=True, **options)
    assert report.size > model.parameters // 2 and report.options["calibration"]["tokens"]


def test_a_calibrated_gguf_is_planned(model, tmp_path):
    assert_planned(model, tmp_path / "model.gguf", "gguf", quant="q4_k_m", modalities="text")


def test_a_calibrated_folder_is_planned(model, tmp_path):
    scheme = "mxfp4" if model.family == "gpt_oss" else "nvfp4"  # No engine takes its experts in another.
    assert_planned(model, tmp_path / "out", "hf", quant=scheme, engine="vllm")

"""`verify` says what it compared an export with, and misses no part of a tokenizer."""

import pytest

import weightcast
from support.adapters import adapted
from support.cli import run
from support.exports import edit_json
from support.folders import copied
from support.models import tiny

NFC, BYTES = {"type": "NFC"}, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
APPENDING = {
    "type": "TemplateProcessing",
    "single": [TEXT, {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}],
    "pair": [TEXT, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}},
}


def test_what_the_manifest_applies_is_named(tmp_path):
    base, adapter, out = tiny("llama-llama3").path, tmp_path / "adapter", tmp_path / "out"
    adapted("llama-llama3").save_pretrained(adapter)
    weightcast.export(base, out, "hf", lora=adapter, overrides={"rms_norm_eps": 0.01}, drop=["rope-scaling"])
    compared = f"{base}, with the adapter {adapter} merged, --set rms_norm_eps=0.01, --drop rope-scaling"
    assert f"Compared {out} with {compared}.\n" in run("verify", out, "--source", base).err
    assert run("verify", out, "--json").json["compared_with"] == compared
    assert weightcast.verify(out, checksums_only=True).compared_with is None


@pytest.mark.parametrize("target", ["hf", "trtllm"])
@pytest.mark.parametrize(
    ("stage", "whole", "named"),
    [
        ("decoder", BYTES, "decoder lacks the source's ByteLevel"),
        ("normalizer", NFC, "normalizer lacks the source's NFC"),
        ("post_processor", APPENDING, "post_processor does not add <|endoftext|>"),
    ],
)
def test_a_lost_stage_of_the_tokenizer_fails(stage, whole, named, target, tmp_path):
    source, out = copied(tmp_path), tmp_path / "out"
    with edit_json(source / "tokenizer.json") as spec:
        spec[stage] = whole
    weightcast.export(source, out, target, verify=True)
    (out / "weightcast.json").unlink()
    with edit_json(out / "tokenizer.json") as spec:
        spec[stage] = None
    with pytest.raises(weightcast.VerificationError) as failure:
        weightcast.verify(out, source)
    assert named in " ".join(failure.value.report.failures)

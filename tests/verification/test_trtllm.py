"""Faults planted in a TensorRT-LLM checkpoint that has no manifest."""

import pytest

import weightcast
from support.exports import edit_json, edit_safetensors, foreign_copy, source_of


def test_a_dtype_that_the_decoder_lacks(tmp_path):
    checkpoint = foreign_copy(tmp_path, "llama", "trtllm", tp=2)
    with edit_json(checkpoint / "config.json") as config:
        config["logits_dtype"] = "int8"
    with pytest.raises(weightcast.VerificationError, match="logits_dtype is int8"):
        weightcast.verify(checkpoint)


@pytest.mark.parametrize("scale", [1e-30, 1e30, 0, -1])
def test_a_kv_scale_that_empties_the_cache(scale, tmp_path):
    checkpoint = foreign_copy(tmp_path, "llama", "trtllm", kv_cache="fp8")
    with edit_safetensors(checkpoint / "rank0.safetensors") as (tensors, _):
        tensors["transformer.layers.1.attention.kv_cache_scaling_factor"][0] = scale
    with pytest.raises(weightcast.VerificationError, match="whole kv cache"):
        weightcast.verify(checkpoint)


@pytest.mark.parametrize("damage", [lambda codes: codes * 0, lambda codes: codes.roll(1, 1)], ids=["zeroed", "shifted"])
def test_calibration_does_not_excuse_other_weights(damage, tmp_path):
    checkpoint = foreign_copy(tmp_path, "tiled", "trtllm", tp=2, quant="int4-group")
    with edit_safetensors(checkpoint / "rank1.safetensors") as (tensors, _):
        tensors["transformer.layers.0.mlp.proj.prequant_scaling_factor"][3] = 2
        tensors["transformer.layers.0.mlp.proj.weight"] = damage(tensors["transformer.layers.0.mlp.proj.weight"])
    with pytest.raises(weightcast.VerificationError, match=r"layers\.0\.mlp\.down\.weight .* lost its signs"):
        weightcast.verify(checkpoint, source_of("tiled").path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("kv_cache_config:\n  max_attention_window: [12]\n", "window of layer 0 is 12"), ("[", "not valid YAML")],
)
def test_the_servers_windows(text, message, tmp_path):
    checkpoint = foreign_copy(tmp_path, "mistral-window", "trtllm", tp=2)
    (checkpoint / "serve.yaml").write_text(text)
    with pytest.raises(weightcast.VerificationError, match=message):
        weightcast.verify(checkpoint, source_of("mistral-window").path)

import json
import shutil

import numpy as np
import pytest

import weightcast
from oracles.trtllm_modelopt import JOBS, modelopt_export
from support.exports import edit_json, edit_safetensors, foreign_copy, source_of
from support.models import reference_logits, tiny

CORRECTIONS = {
    "llama-biases": {"attn_bias": True, "mlp_bias": True},
    "qwen2": {"qwen_type": "qwen2", "seq_length": 8192},
    "qwen3": {"qwen_type": "qwen3", "seq_length": 8192, "attn_bias": False},
    "phi": {"rotary_pct": 0.5},
    "gpt2": {"position_embedding_type": "learned_absolute"},
}
"""What ModelOpt's config gets wrong where tensorrt_llm is not installed."""


def from_modelopt(name, folder):
    shutil.copytree(modelopt_export(name), folder, dirs_exist_ok=True)
    with edit_json(folder / "config.json") as config:
        config.update(CORRECTIONS.get(JOBS[name].case, {}))
        config["rotary_base"] = 5000.0  # transformers 4, under ModelOpt, does not read the base as 5 saves it.
        if JOBS[name].recipe:
            config["quantization"]["pre_quant_scale"] = False
    return folder


@pytest.mark.parametrize("name", sorted(JOBS.keys() - {"phi-tp2-unpadded-bias", "phi3", "phi3-tp2", "phi3-tp4"}))
def test_modelopts_tensors_pass_under_a_correct_config(name, tmp_path):
    report = weightcast.verify(from_modelopt(name, tmp_path), JOBS[name].source().path)
    assert (report.steps["values"].status, report.steps["values"].not_checked, report.warnings) == ("passed", (), ())


def test_modelopts_unpadded_phi_head_bias_fails(tmp_path):
    name = "phi-tp2-unpadded-bias"
    with pytest.raises(weightcast.VerificationError, match=r"lm_head\.bias in .*rank1.* has shape \[165\]"):
        weightcast.verify(from_modelopt(name, tmp_path), JOBS[name].source().path)


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        ("llama-biases", {"tp": 8, "parallel_embedding": "vocab"}, {"tp": 4}),
        ("gemma", {"tp": 8}, {"tp": 4}),
        ("mixtral", {"tp": 8, "moe_ep": 2}, {"tp": 4, "moe_ep": 4}),
        ("qwen2", {"tp": 8, "pp": 2, "parallel_embedding": "hidden"}, {"tp": 4, "pp": 3}),
    ],
)
def test_tp_8_resharded_to_tp_4_equals_a_direct_export(case, first, second, tmp_path):
    source = tiny(case, dtype="bfloat16", num_attention_heads=24).path
    weightcast.export(source, tmp_path / "8", "trtllm", **first)
    weightcast.export(tmp_path / "8", tmp_path / "resharded", "trtllm", **second)
    weightcast.export(source, tmp_path / "direct", "trtllm", **second)
    resharded, direct = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir() if file.name != "weightcast.json"}
        for name in ("resharded", "direct")
    )
    assert resharded.keys() == direct.keys()
    assert [name for name in direct if direct[name] != resharded[name]] == []


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("llama-yarn", {}),
        ("llama-tied", {"tie_word_embeddings": True}),
        ("mistral-window", {"sliding_window": 11}),
        ("gemma2", {"sliding_window": 11}),
        *((case, {}) for case in ("gemma3", "qwen3-moe", "phi", "phi3-longrope", "gpt2", "gpt1", "opt-350m")),
    ],
)
def test_the_way_back_to_hugging_face(case, overrides, tmp_path):
    from transformers import AutoModelForCausalLM

    checkpoint = foreign_copy(tmp_path, case, "trtllm", tp=2)
    (checkpoint / "serve.yaml").unlink(missing_ok=True)  # Other writers have no such file.
    report = weightcast.export(checkpoint, tmp_path / "hf", "hf", overrides=overrides)
    module = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", attn_implementation="eager")
    np.testing.assert_allclose(reference_logits(module, range(9, 49)), tiny(case).logits(range(9, 49)), atol=2e-4)
    if "sliding_window" in overrides:
        assert 'overrides={"sliding_window"' in weightcast.load(checkpoint).warnings[0]
        assert not report.warnings


def test_tying_a_head_that_differs_is_refused(tmp_path):
    checkpoint = foreign_copy(tmp_path, "llama", "trtllm", tp=2)
    with pytest.raises(weightcast.InputError, match="must be a copy"):
        weightcast.export(checkpoint, tmp_path / "hf", "hf", overrides={"tie_word_embeddings": True})


def test_what_nvidias_converter_adds_is_passed_over(tmp_path):
    import torch

    checkpoint = foreign_copy(tmp_path, "llama", "trtllm", tp=1)
    with edit_safetensors(checkpoint / "rank0.safetensors") as (tensors, _):
        tensors |= {name: torch.ones(3) for name in ("rotary_inv_freq", "embed_positions_for_gpt_attention")}
    with edit_json(checkpoint / "config.json") as config:
        config |= {"moe": {"num_experts": 0, "top_k": 0, "normalization_mode": None}, "residual_multiplier": 1.0}
        config["from_the_future"] = 1
    (warning,) = weightcast.verify(checkpoint, tiny().path).warnings
    assert "from_the_future" in warning


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pretrained_config": {}}, "built TensorRT engine"),
        ({"architecture": "DecoderModel"}, "encoder-decoder"),
        ({"architecture": "BaichuanForCausalLM"}, "BaichuanForCausalLM cannot be read"),
        ({"architecture": "Qwen2ForCausalLM"}, "gives no qwen_type"),
        ({"quantization": {"quant_algo": "W4A16_GPTQ"}}, "packed for one kind of GPU"),
        ({"quantization": {"quant_algo": "NVFP4"}}, "but the config implies"),
        ({"quantization": {"quant_algo": "FP8"}}, "is fp32, but must be float8"),
        ({"quantization": {"kv_cache_quant_algo": "FP8"}}, "kv_cache_scaling_factor"),
        ({"mapping": {"world_size": 2, "tp_size": 2, "ppsize": 1}}, "Did you mean pp_size"),
        ({"mapping": {"tp_size": 2}}, "world_size is 1"),
        ({"mapping": {"world_size": 3, "tp_size": 3}}, "do not divide among 3"),
        ({"rotary_scaling": {"rope_type": "default"}}, "must be null"),
        ({"mup_width_multiplier": 0.2}, "mup_width_multiplier"),
        ({"rotary_pct": 0.5}, "rotary_pct"),
        ({"hidden_act": "swish"}, "hidden_act cannot be swish"),
        ({"dtype": "float16"}, "is fp32, but must be fp16"),
        ({"num_hidden_layers": 10**9}, "above the limit"),
    ],
    ids=json.dumps,
)
def test_refusals_name_their_cause(change, message, tmp_path):
    checkpoint = foreign_copy(tmp_path, "llama", "trtllm", tp=2)
    with edit_json(checkpoint / "config.json") as config:
        config.update(change)
    with pytest.raises(weightcast.InputError, match=message):
        weightcast.load(checkpoint)


def test_weights_packed_for_a_gpu_are_refused(tmp_path):
    checkpoint = foreign_copy(tmp_path, "tiled", "trtllm", quant="int8-wo", dtype="fp16")
    with edit_safetensors(checkpoint / "rank0.safetensors") as (tensors, _):
        name = "transformer.layers.0.attention.qkv.weight"
        tensors[name] = tensors[name].T.char()
    with pytest.raises(weightcast.UnsupportedError, match="packed for the GPU"):
        weightcast.load(checkpoint)


def test_one_fp8_scale_for_a_whole_tensor(tmp_path):
    import torch

    checkpoint = foreign_copy(tmp_path, "llama", "trtllm", tp=2)
    for file in checkpoint.glob("rank*"):
        with edit_safetensors(file) as (tensors, _):
            for name in [name for name in tensors if "layers" in name and tensors[name].ndim == 2]:
                module, scale = name.removesuffix(".weight"), tensors[name].abs().max() / 448
                tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn).view(torch.int8)
                tensors[f"{module}.weights_scaling_factor"] = scale
                tensors[f"{module}.activation_scaling_factor"] = torch.ones(1)
    with edit_json(checkpoint / "config.json") as config:
        config["quantization"] = {"quant_algo": "FP8"}
    assert "within their rounding step" in weightcast.verify(checkpoint, tiny().path).steps["values"].summary


def test_awqs_input_scales_are_multiplied_in_and_then_values_cannot_be_checked(tmp_path):
    checkpoint = foreign_copy(tmp_path, "tiled", "trtllm", tp=2, quant="int4-group")
    expected = weightcast.load(checkpoint)["layers.0.mlp.down.weight"].numpy()
    with edit_safetensors(checkpoint / "rank1.safetensors") as (tensors, _):
        tensors["transformer.layers.0.mlp.proj.prequant_scaling_factor"][3] = 2
    expected[:, 256 + 3] *= 2
    np.testing.assert_array_equal(weightcast.load(checkpoint)["layers.0.mlp.down.weight"].numpy(), expected)
    assert weightcast.verify(checkpoint, source_of("tiled").path).steps["values"].status == "not checked"

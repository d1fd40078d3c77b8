"""The families of the largest models, calibrated and rounded to each scheme of `hf`, and to GGUF's blocks."""

import copy
import os

import numpy as np
import pytest
import torch

import weightcast
from support.folders import assert_computes, copied, edit_json, edit_tensors
from support.gguf_cases import CHANGES
from support.models import CASES, IDS, MORE_CASES, reference_logits, tiny
from support.quantized import calibration_file, tensors_in
from support.with_vision import WITH_VISION, with_vision
from weightcast.engines.forward import NumpySession
from weightcast.quantization.schemes import offered_by

_WIDTHS = ("intermediate_size", "moe_intermediate_size", "dense_intermediate_size", "shared_intermediate_size")
_WIDTHS += ("share_expert_dim", "moe_shared_expert_intermediate_size", "moe_latent_size")
_WIDTHS += ("shared_expert_intermediate_size",)
BLOCKS = dict.fromkeys((*_WIDTHS, "hidden_size", "kv_lora_rank", "q_lora_rank", "o_lora_rank"), 128)
BLOCKS |= {"num_attention_heads": 4, "o_groups": 2, "v_head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 16}
FAMILIES = ["deepseek-v3.2", "glm-5", "deepseek-v4", "minimax-m2", "minimax-m3", "mimo-v2", "nemotron-3-latent"]
FAMILIES += ["qwen4-exp", *WITH_VISION]
SCHEMES = offered_by("hf") if os.environ.get("WEIGHTCAST_SWEEP") == "all" else ["nvfp4"]
LIMITS = dict.fromkeys(("step-3.7", "qwen4-exp"), 1.0)
"""Their random weights are so sensitive that q8_0 moves the logits by 0.04 or more. Unrelated logits would give 1.4."""


def in_blocks(case, **changes):
    keys = WITH_VISION[case][1] if case in WITH_VISION else (CASES | MORE_CASES)[case][1]
    sizes = {key: size for key, size in BLOCKS.items() if key in keys}
    if "kv_lora_rank" in keys:
        sizes |= {"num_key_value_heads": 4, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
    elif "hybrid_override_pattern" in keys:
        sizes |= {"head_dim": 32, "ssm_state_size": 8}
    elif "hc_count" in keys:
        sizes |= {"head_dim": 32, "hc_lowrank": 32, "linear_num_value_heads": 4, "heads_per_ngram": 1}
        sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    elif not case.startswith("qwen3-vl"):
        sizes["head_dim"] = 32
    return (with_vision if case in WITH_VISION else tiny)(case, dtype="bfloat16", **sizes | changes)


def first_error(out, source):
    """At the first positions, since rounding changes which keys and experts later ones pick."""
    logits, truth = NumpySession(weightcast.load(out)).feed(IDS[:8], all_logits=True), source.logits(IDS[:8])
    return np.median(np.linalg.norm(logits - truth, axis=1) / np.linalg.norm(truth, axis=1))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("case", FAMILIES)
def test_each_scheme_rounds_most_weights_and_verifies(case, scheme, tmp_path):
    source, out = in_blocks(case), tmp_path / "out"
    calibrated = {} if scheme in ("fp8", "fp8-block") else {"calibrate": calibration_file()}
    weightcast.export(source.path, out, "hf", quant=scheme, engine="vllm", verify=True, **calibrated)
    experts = [each for name, each in tensors_in(out).items() if ".experts." in name and "scale" not in name]
    assert experts or case == "qwen3-vl"
    assert not any(each.dtype == torch.bfloat16 for each in experts)
    assert 0 < first_error(out, source) < LIMITS.get(case, 0.7)


@pytest.mark.parametrize("case", ["glm-5", "deepseek-v4", "step-3.7", "qwen4-exp"])
def test_calibrated_blocks_of_gguf(case, tmp_path):
    source, out = in_blocks(case, **CHANGES.get(case, {})), tmp_path / "model.gguf"
    weightcast.export(
        source.path, out, "gguf", quant="q4_0", calibrate=calibration_file(), modalities="text", verify=True
    )
    assert 0 < first_error(out, source) < LIMITS.get(case, 0.7)


def test_the_language_model_alone_is_calibrated_too(tmp_path):
    options = {"quant": "fp8-static", "calibrate": calibration_file(), "modalities": "text"}
    weightcast.export(in_blocks("kimi-k2.5").path, tmp_path / "out", "hf", verify=True, **options)
    assert any(name.endswith(".input_scale") for name in tensors_in(tmp_path / "out"))


def test_modelopts_mxfp8_is_read(tmp_path):
    source, generator = copied(tmp_path), torch.Generator().manual_seed(0)
    module, name = copy.deepcopy(tiny().module), "model.layers.0.self_attn.o_proj.weight"
    codes = torch.randn(module.get_parameter(name).shape, generator=generator).to(torch.float8_e4m3fn)
    exponents = torch.randint(121, 125, (len(codes), codes.shape[1] // 32), generator=generator).byte()
    module.get_parameter(name).data = codes.float() * 2.0 ** (exponents.float() - 127).repeat_interleave(32, 1)
    edit_tensors(source / "model.safetensors", lambda tensors: tensors | {name: codes, f"{name}_scale": exponents})
    edit_json(source / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "MXFP8"})
    assert_computes(source, reference_logits(module, IDS))
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert torch.equal(tensors_in(tmp_path / "out")[f"{name}_scale"], exponents)

"""What every case of `support/cases` must do, whichever other targets take it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import weightcast
from support.adapters import adapted
from support.folders import assert_computes
from support.models import IDS, MORE_CASES, reference_logits, tiny
from weightcast.engines.forward import NumpySession


@pytest.mark.parametrize("case", MORE_CASES)
def test_a_folder_and_a_module_give_the_logits_of_transformers(case):
    expected = tiny(case).logits()
    model = assert_computes(tiny(case).path, expected)
    assert assert_computes(tiny(case).module, expected).config == model.config
    session = NumpySession(model)
    in_steps = [session.feed(ids, all_logits=True) for ids in (IDS[:2], IDS[2:3], IDS[3:30], IDS[30:31], IDS[31:])]
    np.testing.assert_allclose(np.concatenate(in_steps), expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("case", MORE_CASES)
def test_transformers_computes_the_same_from_an_export(case, tmp_path):
    model = replace(weightcast.load(tiny(case).path), checkpoint=None)  # So that its family must write it anew.
    weightcast.export(model, tmp_path / "out", "hf", max_shard_size="2MB", verify=True)
    module, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    np.testing.assert_allclose(reference_logits(module, IDS), tiny(case).logits(), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "feature"),
    [("olmo2", "qk-norm-across-heads"), ("deepseek-v3", "sigmoid-routing"), ("nemotron-h", "mamba2")],
)
@pytest.mark.parametrize("target", ["trtllm", "opennmt", "onnx"])
def test_a_target_refuses_by_name_what_it_has_not_opted_into(case, feature, target, tmp_path):
    expected = rf"\({feature}\).*Targets that take this model: .*hf"
    if (case, target) == ("deepseek-v3", "trtllm"):
        expected = "latent attention.*export hf"
    with pytest.raises(weightcast.UnsupportedError, match=expected):
        weightcast.export(tiny(case).path, tmp_path / "out", target)


@pytest.mark.parametrize(
    ("case", "kept"), [("deepseek-v3", "e_score_correction_bias"), ("nemotron-h", "A_log"), ("nemotron-h", "dt_bias")]
)
def test_a_cast_leaves_alone_what_needs_fp32(case, kept, tmp_path):
    weightcast.export(tiny(case).path, tmp_path / "out", "hf", dtype="bf16", verify=True)
    source, cast = (load_file(folder / "model.safetensors") for folder in (tiny(case).path, tmp_path / "out"))
    names = [name for name in source if name.endswith(kept)]
    assert names and all(torch.equal(cast[name], source[name]) for name in names)
    assert cast["lm_head.weight"].dtype == torch.bfloat16


def linear_layers(case):
    modules = tiny(case).module.named_modules()
    names = (name for name, each in modules if type(each).__name__ in ("Linear", "FalconLinear"))
    return [name for name in names if not name.endswith(("lm_head", "mixer.out_proj"))]  # peft refuses Mamba's.


@pytest.mark.parametrize(
    "case",
    [
        *("deepseek-v3", "gptj", "gpt-neox", "falcon-40b", "glm", "qwen3-next", "qwen3.5", "gemma4"),
        *("deepseek-v3.2", "glm-5", "deepseek-v4", "minimax-m2", "minimax-m3", "mimo-v2", "nemotron-3-latent"),
        "qwen4-exp",
    ],
)
def test_an_adapter_merges_into_rows_however_the_checkpoint_fuses_and_interleaves_them(case, tmp_path):
    module = adapted(case, target_modules=linear_layers(case))
    module.save_pretrained(tmp_path)
    assert_computes(tiny(case).path, reference_logits(module, IDS), lora=tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        *("gpt-oss", "llama4", "granitemoe", "gemma4-moe", "qwen3.5-moe", "phimoe", "olmoe"),
        *("glm-5", "deepseek-v4", "minimax-m2", "qwen4-exp"),
    ],
)
def test_an_adapter_merges_into_stacked_experts(case, tmp_path):
    module = adapted(case, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    module.save_pretrained(tmp_path)
    assert_computes(tiny(case).path, reference_logits(module, IDS), lora=tmp_path)

"""Exports, run rank by rank from their files alone, against transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest

import weightcast
from support.models import CASES, LLAMA3, ORIGINAL, reference_logits, tiny
from support.trtllm import executed_logits

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3-moe": "Qwen3MoeForCausalLM",
    "phi": "PhiForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
    "gpt2": "GPTForCausalLM",
    "opt": "OPTForCausalLM",
    "opt-350m": "OPTForCausalLM",
    "gpt1": "OPTForCausalLM",
}


def assert_exact(model, out, source=None, **options):
    np.testing.assert_allclose(executed_logits(source or model.path, out, **options), model.logits(), atol=2e-4)
    return json.loads((out / "config.json").read_text())


@pytest.mark.parametrize("tp", [1, 4])
@pytest.mark.parametrize("case", CASES)
def test_every_family(case, tp, tmp_path):
    config = assert_exact(tiny(case), tmp_path, tp=tp)
    assert config["architecture"] == CLASSES.get(case, CLASSES[case.partition("-")[0]])


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("llama", {"tp": 2, "pp": 2}),
        ("llama", {"pp": 3}),
        ("llama", {"tp": 4, "parallel_embedding": "vocab"}),
        ("llama-tied", {"tp": 2, "pp": 2}),
        ("llama-tied", {"tp": 4, "pp": 3, "parallel_embedding": "hidden"}),
        ("llama-biases", {"tp": 2, "pp": 2}),
        ("mixtral", {"tp": 2, "moe_ep": 2}),
        ("mixtral", {"tp": 4, "moe_ep": 2, "pp": 2}),
        ("mixtral", {"tp": 4, "moe_tp": 1}),
        ("mixtral", {"tp": 2, "moe_tp": 2, "moe_ep": 1}),
        ("qwen2", {"tp": 2, "pp": 2}),
        ("qwen3", {"tp": 2, "pp": 2}),
        ("qwen3-moe", {"tp": 6, "moe_ep": 3, "pp": 2}),
        ("qwen3-moe", {"tp": 12, "moe_ep": 6}),
        ("phi", {"tp": 2, "parallel_embedding": "vocab"}),
        ("gemma", {"tp": 2, "pp": 2, "parallel_embedding": "hidden"}),
        ("gemma", {"parallel_embedding": "vocab"}),
        ("gemma2", {"tp": 2, "pp": 2}),
        ("gemma3", {"tp": 2, "pp": 3}),
        ("gpt2", {"tp": 4, "pp": 2, "parallel_embedding": "vocab"}),
        ("opt-350m", {"tp": 2, "parallel_embedding": "hidden"}),
    ],
    ids=str,
)
def test_splits(case, options, tmp_path):
    assert_exact(tiny(case), tmp_path, **options)


@pytest.mark.parametrize(
    ("case", "config", "options"),
    [
        ("llama", {"num_hidden_layers": 7, "intermediate_size": 48, "num_key_value_heads": 6}, {"tp": 3, "pp": 4}),
        ("llama", {"intermediate_size": 48, "num_key_value_heads": 3}, {"tp": 12}),
        ("llama", {"hidden_act": "relu2", "rope_scaling": LLAMA3 | {"factor": 32.0, "high_freq_factor": 2.0}}, {}),
        ("llama", {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.4}}, {}),
        ("llama-dynamic", {"max_position_embeddings": 16}, {}),
        ("qwen3-moe", {"norm_topk_prob": False}, {"tp": 2}),
        ("phi3", {"partial_rotary_factor": 0.75}, {"tp": 2}),
        ("gpt2", {"scale_attn_weights": False, "layer_norm_epsilon": 1e-2, "n_positions": 41}, {"tp": 2}),
        ("gpt2", {"n_positions": 41}, {"tp": 4, "parallel_embedding": "vocab"}),
        ("opt", {"enable_bias": False}, {"tp": 2}),
        ("gemma3", {"layer_types": ["sliding_attention"] * 3}, {}),
        ("gemma3", {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}, {"pp": 2}),
    ],
    ids=str,
)
def test_unusual_configs(case, config, options, tmp_path):
    assert_exact(tiny(case, **config), tmp_path, **options)


@pytest.mark.parametrize(("case", "architecture"), [("phi3", "LlamaForCausalLM"), ("opt", "GPTForCausalLM")])
def test_an_equal_class_stands_in_for_one_without_stages(case, architecture, tmp_path):
    assert assert_exact(tiny(case), tmp_path, tp=2, pp=2)["architecture"] == architecture


@pytest.mark.parametrize("case", CLASSES)
@pytest.mark.parametrize("family", [None, "llama"])
def test_the_family_only_breaks_ties(case, family, tmp_path):
    assert_exact(tiny(case), tmp_path, replace(weightcast.load(tiny(case).path), family=family), tp=2)


@pytest.mark.parametrize(
    ("hub_id", "options", "head_rows"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", {"tp": 3, "pp": 2}, 16384), ("openai-community/gpt2", {"tp": 2}, 25129)],
)
def test_real_models(hub_id, options, head_rows, tmp_path):
    import torch
    from safetensors import safe_open
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "The capital of France is Paris, and the capital of Italy is"
    ids = AutoTokenizer.from_pretrained(hub_id)(text).input_ids
    logits = executed_logits(hub_id, tmp_path, ids, **options)
    expected = reference_logits(AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32), ids)
    np.testing.assert_allclose(logits, expected, atol=2e-3)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(text).input_ids == ids
    assert tokenizer.decode(logits[-1].argmax()) == " Rome"
    with safe_open(max(tmp_path.glob("rank*")), "pt") as last:
        assert last.get_slice("lm_head.weight").get_shape()[0] == head_rows


@pytest.mark.parametrize(("case", "width"), [("llama-biases", 3000), ("mixtral", 1000)])
def test_ranks_of_several_pieces(case, width, tmp_path):
    """The writer's pieces then begin and end inside matrices and experts."""
    model = tiny(case, intermediate_size=width, num_hidden_layers=2)
    assert_exact(model, tmp_path, tp=4)
    assert (tmp_path / "rank0.safetensors").stat().st_size > 2 << 20

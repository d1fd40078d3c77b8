import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import weightcast
from oracles.transformers4 import logits_and_resaved_configs
from support.cli import run
from support.folders import assert_computes, copied, edit_json, edit_tensors, refusal
from support.models import CASES, CHAT_TEMPLATE, IDS, LONGROPE, ORIGINAL, VOCAB, reference_logits, tiny
from weightcast.canonical import rewrite
from weightcast.tensors.compose import zeros

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 8.0}
MODELS = {case: (case, {}) for case in CASES} | {
    "yarn-mscale": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 2.0}}),
    "yarn-untruncated": ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.5, "truncate": False}}),
    "llama-longrope": ("llama", {"rope_scaling": LONGROPE | ORIGINAL | {"factor": 8.0, "attention_factor": 1.4}}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3-biases": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3-moe-mixed": ("qwen3-moe", {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen3-moe-window": ("qwen3-moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9}),
    "mistral-odd-heads": ("mistral", {"num_attention_heads": 10, "head_dim": 12}),
    "mixtral-window": ("mixtral", {"sliding_window": 9}),
    "phi3-partial": ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 9}),
    "gemma2-no-window": ("gemma2", {"sliding_window": 4096, "attn_logit_softcapping": None}),
    "gemma3-scaled": ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3-no-window": ("gemma3", {"sliding_window": 4096}),
    "gpt2-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    "opt-bare": ("opt", {"enable_bias": False, "_remove_final_layer_norm": True}),
}


def source_of(name):
    case, config = MODELS[name]
    return tiny(case, **config)


def logits_in_transformers(folder):
    module, report = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return reference_logits(module, IDS)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("hf")
    for name in MODELS:
        weightcast.export(source_of(name).path, root / name, "hf", max_shard_size="2MB")
    yield {name: root / name for name in MODELS}
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def in_transformers4(exports, tmp_path_factory):
    results = logits_and_resaved_configs(list(exports.values()), IDS, tmp_path_factory.mktemp("transformers4"))
    return dict(zip(exports, results, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_transformers_4_and_5_compute_what_the_source_does(name, exports, in_transformers4):
    expected = source_of(name).logits()
    assert_close(logits_in_transformers(exports[name]), expected)
    assert_close(in_transformers4[name][0], expected)


@pytest.mark.parametrize("name", MODELS)
def test_configs_saved_by_transformers_4_and_5_are_read_right(name, exports, in_transformers4, tmp_path):
    model = assert_computes(source_of(name).path, source_of(name).logits())
    assert model.family == CASES[MODELS[name][0]][0]
    for file in exports[name].glob("model*"):
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "config.json").write_text(in_transformers4[name][1])
    assert weightcast.load(tmp_path).config == model.config


@pytest.mark.parametrize("case", ["mistral-window", "qwen2", "phi3-longrope", "gemma2", "gpt2", "gpt1", "phi"])
def test_a_model_of_no_known_family_finds_one(case, tmp_path):
    report = weightcast.export(
        replace(weightcast.load(tiny(case).path), family=None, checkpoint=None), tmp_path / "out", "hf"
    )
    assert "which computes the same" in " ".join(report.notes)
    assert_close(logits_in_transformers(tmp_path / "out"), tiny(case).logits())


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("gemma2", rewrite.fold_norm_offset),
        ("gemma", rewrite.fold_embedding_scale),
        ("qwen2", lambda model: rewrite.with_zero_biases(model, mlp=True)),
        ("opt-350m", rewrite.fold_projections),
    ],
)
def test_a_model_that_another_format_rewrote_still_fits(case, change, tmp_path):
    weightcast.export(change(weightcast.load(tiny(case).path)), tmp_path / "out", "hf")
    assert_close(logits_in_transformers(tmp_path / "out"), tiny(case).logits())


@pytest.mark.parametrize("case", ["llama-llama3", "mixtral", "phi", "gemma", "gpt1"])
def test_the_way_back_from_tensorrt_llm(case, tmp_path):
    weightcast.export(tiny(case).path, tmp_path / "ranks", "trtllm", tp=2)
    weightcast.export(tmp_path / "ranks", tmp_path / "out", "hf")
    assert_close(logits_in_transformers(tmp_path / "out"), tiny(case).logits())


def test_windows_that_differ_by_layer_reach_transformers(tmp_path):
    overrides = {"layer_types": [SLIDING, FULL, SLIDING]}
    model = weightcast.load(tiny("mistral-window").path, overrides=overrides)
    weightcast.export(model, tmp_path / "out", "hf")
    assert [layer.attention.window for layer in model.config.layers] == [11, None, 11]
    assert_computes(model, logits_in_transformers(tmp_path / "out"))


def test_a_mix_of_features_that_no_family_has_is_refused(tmp_path):
    model = weightcast.load(tiny("llama").path)
    config = model.config.with_head(bias=True)
    model = replace(model, config=config, tensors={**model.tensors, "head.bias": zeros((VOCAB,), model.dtype)})
    with pytest.raises(weightcast.UnsupportedError, match=r"llama cannot express this model's head\.bias"):
        weightcast.export(model, tmp_path / "out", "hf")


def test_shards_keep_to_their_size_and_match_their_index(tmp_path):
    assert run("export", "hf", tiny().path, tmp_path / "out", "--max-shard-size", "200KiB").code == 0
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in (tmp_path / "out").glob("*.safetensors")}
    sizes = [[tensor.nbytes for tensor in shard.values()] for shard in shards.values()]
    assert all(sum(each) <= 200 * 1024 or len(each) == 1 for each in sizes)
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(map(sum, sizes))


@pytest.mark.parametrize("size", ["0", "big", "-5GB", "5 parsecs"])
def test_a_shard_size_must_be_one(size, tmp_path):
    assert "such as 5GB" in refusal(tiny().path, tmp_path, f"--max-shard-size={size}")


def test_the_same_dtype_means_the_same_bytes(tmp_path):
    source, name = copied(tmp_path, "gpt2", dtype="bfloat16"), "transformer.h.0.attn.c_attn.weight"
    subnormals = torch.arange(1, 128, dtype=torch.int16).view(torch.bfloat16)
    edit_tensors(source / "model.safetensors", lambda tensors: tensors[name][3, :127].copy_(subnormals))
    weightcast.export(source, tmp_path / "out", "hf")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "out"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name].view(torch.int16), after[name].view(torch.int16)) for name in before)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["torch_dtype"] == "bfloat16"


def test_generation_settings_tokenizer_and_template_carry_over(tmp_path):
    source = copied(tmp_path)
    edit_json(source / "generation_config.json", eos_token_id=[5, 2], do_sample=True, top_p=0.9, top_k=float("inf"))
    weightcast.export(source, tmp_path / "out", "hf")
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.eos_token_id, generation.do_sample, generation.top_p) == ([2, 5], True, 0.9)
    ours, theirs = AutoTokenizer.from_pretrained(tmp_path / "out"), AutoTokenizer.from_pretrained(source)
    assert ours.chat_template == CHAT_TEMPLATE
    assert ours.encode("naps  1234 é") == theirs.encode("naps  1234 é")

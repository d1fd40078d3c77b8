"""Exports, taken through TensorRT-LLM's own Python with the commands that we print."""

import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import weightcast
from oracles import trtllm, trtllm_source
from support.models import CASES, IDS, LLAMA3, ORIGINAL, tiny
from support.trtllm import FURTHER_CASES, WITHOUT_STAGES, built_logits, greedy, tiled, tolerance, windows_of

pytestmark = trtllm_source.needs_source()
ALL_CASES = [*CASES, *FURTHER_CASES]
ONE_STAGE = {"phi", "phi3-longrope", "opt-350m", "gpt1"} | {
    c for c, name in FURTHER_CASES.items() if name in WITHOUT_STAGES
}
MIXTURES = ["mixtral", "qwen3-moe", "qwen2-moe", "dbrx", "phimoe", "granitemoe"]
DENSE = [
    "llama-biases",
    "qwen2",
    "qwen3",
    "phi",
    "phi3",
    "gemma",
    "gemma2",
    "gemma3",
    "gpt2",
    "opt",
    "gptj",
    "gpt-neox",
    "falcon-7b",
    "falcon-40b",
    "falcon-rw",
    "bloom",
    "mpt",
    "cohere",
    "cohere-qk-norm",
    "olmo",
    "glm",
    "gpt-bigcode",
    "starcoder2",
    "nemotron",
    "persimmon",
    "stablelm",
    "granite",
]
ROWWISE = [
    "llama-biases",
    "qwen2",
    "phi3",
    "gemma",
    "gpt2",
    "opt",
    "falcon-7b",
    "falcon-40b",
    "bloom",
    "mpt",
    "cohere",
    "olmo",
    "glm",
    "gpt-bigcode-all-heads",
    "starcoder2",
    "nemotron",
    "stablelm",
    "granite",
]
WITHOUT_CLAMPS = {"olmo": {"clip_qkv": None}, "mpt": {"attn_config": {"clip_qkv": None}}}


def assert_exact(model, out, **options):
    np.testing.assert_allclose(built_logits(model.path, out / "ckpt", **options), model.logits(), atol=tolerance(model))


@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("case", ALL_CASES)
def test_every_family(case, tp, tmp_path):
    """At tp 2 with stages where the class has them, and at tp 4 with a split embedding."""
    pp = 2 if tp == 2 and case not in ONE_STAGE else 1
    assert_exact(tiny(case), tmp_path, tp=tp, pp=pp, parallel_embedding="vocab" if tp == 4 else None)


@pytest.mark.parametrize("case", MIXTURES)
def test_expert_groups(case, tmp_path):
    assert_exact(tiny(case), tmp_path, tp=4, moe_ep=2)


@pytest.mark.parametrize(
    ("case", "config", "options"),
    [
        *((case, {}, {"tp": 2, "parallel_embedding": "hidden"}) for case in ("llama-tied", "gemma", "gpt2", "bloom")),
        ("llama", {"num_hidden_layers": 7}, {"pp": 4}),
        ("llama", {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.4}}, {}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, {"tp": 2, "pp": 3}),
        ("gemma3", {"rope_scaling": LLAMA3}, {}),
        ("qwen3", {"num_key_value_heads": 12}, {"tp": 2}),
        ("cohere-qk-norm", {"num_key_value_heads": 12}, {"tp": 2}),
        ("gptj", {"n_inner": 272}, {"tp": 2}),
        ("gpt-neox", {"rotary_pct": 1.0, "intermediate_size": 272}, {"tp": 2, "pp": 3}),
        *((case, {"rope_scaling": LLAMA3}, {}) for case in ("glm", "olmo", "stablelm")),
        ("stablelm", {"hidden_act": "gelu_new"}, {"tp": 2}),
    ],
    ids=str,
)
def test_unusual_configs(case, config, options, tmp_path):
    assert_exact(tiny(case, **config), tmp_path, **options)


def test_dynamic_rope_beyond_its_table(tmp_path):
    """The printed line stops at the table's 16 positions, so the engine is given more."""
    model = tiny("llama-dynamic", max_position_embeddings=16)
    (line,) = weightcast.export(model.path, tmp_path / "ckpt", "trtllm").usage
    engine = trtllm_source.build(line + " --max_seq_len 64")
    np.testing.assert_allclose(trtllm_source.logits(engine, IDS), model.logits(), atol=2e-4)


def assert_near(logits, expected, share):
    """By the typical position, as rounding sends some tokens of a mixture to other experts."""
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < share


@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        (case, scheme)
        for case in DENSE + MIXTURES
        for scheme in ("int4-group", "int8-wo")
        if (case, scheme) != ("qwen2-moe", "int4-group")
    ]
    + [(case, "fp8") for case in ROWWISE],
)
def test_schemes(case, scheme, tmp_path):
    """Against the files' own values. The loader rounds scales to 16 bits, and itself rounds the weights of int8-wo."""
    model, out = tiled(case, **WITHOUT_CLAMPS.get(case, {})), tmp_path / "ckpt"
    logits = built_logits(model.path, out, tp=2, quant=scheme, verify=True)
    assert_near(logits, trtllm.logits(out, IDS, windows_of(out)), 0.08 if scheme == "int8-wo" else 0.01)


@pytest.mark.parametrize("case", ["llama", "qwen2-moe", "falcon-40b"])
def test_int4_that_the_builder_rounds(case, tmp_path):
    model = tiled(case)
    assert_near(built_logits(model.path, tmp_path / "ckpt", tp=2, quant="int4-wo"), model.logits(), 0.7)


@pytest.mark.parametrize("case", ["qwen2", "gptj", "bloom"])
def test_fp8_kv_cache(case, tmp_path):
    model = tiny(case, dtype="float16")
    assert_near(built_logits(model.path, tmp_path / "ckpt", tp=2, kv_cache="fp8"), model.logits(), 0.002)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("transformer.ln_f.weight", None, "Required but not provided"),
        ("transformer.ln_f.bias", np.ones(192, np.float32), "Provided but not required"),
        ("transformer.ln_f.weight", np.ones(96, np.float32), "not the same shape"),
    ],
    ids=["missing", "unused", "misshapen"],
)
def test_a_wrong_tensor_fails_the_build(name, value, message, tmp_path):
    report = weightcast.export(tiny().path, tmp_path / "out", "trtllm")
    tensors = load_file(file := tmp_path / "out/rank0.safetensors") | {name: value}
    save_file({key: each for key, each in tensors.items() if each is not None}, file)
    with pytest.raises(trtllm_source.RejectedError, match=message):
        trtllm_source.build(report.usage[0])


def test_a_folder_named_like_a_config_file(tmp_path):
    (line,) = weightcast.export(tiny().path, tmp_path / "my ckpt.json", "trtllm").usage
    assert trtllm_source.build(line).name == "my ckpt.json-engine" and shlex.split(line)[2].endswith("/")


@pytest.mark.parametrize(
    ("hub_id", "options"), [("EleutherAI/pythia-70m", {"tp": 2}), ("ibm-granite/granite-4.0-350m", {"tp": 2, "pp": 2})]
)
def test_real_models_give_transformers_greedy_tokens(hub_id, options, tmp_path):
    prompt, ids = greedy(hub_id)
    logits = built_logits(hub_id, tmp_path / "ckpt", ids[:-1], **options)
    assert logits[len(prompt) - 1 :].argmax(-1).tolist() == ids[len(prompt) :]

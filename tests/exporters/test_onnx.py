"""ONNX exports, run by onnxruntime and onnxruntime-genai and judged by transformers."""

import functools
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import weightcast
from support.cli import run
from support.models import CASES, CONTEXT, FAMILIES, IDS, LONGROPE, ORIGINAL, VOCAB, WIDTH, tiny
from weightcast.canonical.parts.experts import Router
from weightcast.canonical.parts.rope import Rope
from weightcast.engines.forward import NumpySession
from weightcast.engines.onnx_session import OnnxSession

assert_close = functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(case, source_dtype="float32", **options):
        out = tmp_path_factory.mktemp("onnx") / "out"
        return out, weightcast.export(tiny(case, dtype=source_dtype).path, out, target="onnx", **options)

    return export


class Runner:
    """Feeds batches to onnxruntime by the conventional names, as a user's own loop would."""

    def __init__(self, folder, **settings):
        options = onnxruntime.SessionOptions()
        for key, value in {"intra_op_num_threads": 1, **settings}.items():
            setattr(options, key, value)
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def __call__(self, ids, mask=None, cache=None):
        ids = np.array(ids)
        cache = cache or {
            each.name: np.zeros((len(ids), each.shape[1], 0, each.shape[3]), "f2" if "16" in each.type else "f4")
            for each in self.session.get_inputs()[3:]
        }
        past = cache["past_key_values.0.key"].shape[2]
        mask = np.ones((len(ids), past + ids.shape[1]), np.int64) if mask is None else np.array(mask)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1)[:, past:]}
        names = [name.replace("past_key_values", "present") for name in cache]
        logits, *present = self.session.run(["logits", *names], inputs | cache)
        return logits, dict(zip(cache, present, strict=True))


CLASSIC = """gptj gpt-neox gpt-neox-sequential falcon-7b falcon-11b falcon-40b falcon-rw bloom mpt cohere
    cohere-qk-norm dbrx phimoe qwen2-moe glm deepseek-v2 deepseek-v2-lite gpt-bigcode starcoder2 nemotron persimmon
    stablelm olmo granite granitemoe granite4""".split()  # noqa: SIM905


@pytest.mark.parametrize("case", CLASSIC)
def test_it_verifies_in_fp16(case, exported):
    assert exported(case, dtype="fp16", verify=True)[1].verified


@pytest.mark.parametrize("case", [*CASES, *CLASSIC])
def test_logits_match_transformers(case, exported):
    folder, _ = exported(case)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    step, expected = Runner(folder), tiny(case).logits()

    prompt, cache = step([IDS[:30]])
    assert_close(prompt[0], expected[:30])
    one, cache = step([IDS[30:31]], cache=cache)
    assert_close(one[0], expected[30:31])
    assert_close(step([IDS[31:]], cache=cache)[0][0], expected[31:])

    mask = [[0] * 9 + [1] * 22, [1] * 31]
    padded, cache = step([[0] * 9 + IDS[:21], IDS[:30]], [row[:-1] for row in mask])
    assert np.isfinite(padded).all()
    assert_close(padded[0, 9:], expected[:21])
    assert_close(padded[1], expected[:30])
    assert_close(step([IDS[21:22], IDS[30:31]], mask, cache)[0][:, 0], expected[[21, 30]])


def test_padding_before_a_reply_does_not_count_towards_the_window(exported):
    step, mask = Runner(exported("mistral-window")[0]), [1] * 20 + [0] * 6
    _, cache = step([IDS[:20] + [0] * 6], [mask])
    assert_close(step([IDS[20:22]], [[*mask, 1, 1]], cache)[0][0], tiny("mistral-window").logits()[20:22])


@pytest.mark.parametrize("case", ["llama", "gemma2", "mixtral", "phi", "opt-350m"])
def test_fp16(case, exported):
    folder, report = exported(case, "float16")
    logits, _ = Runner(folder)([IDS[:16]])
    assert report.options["dtype"] == "fp16"
    assert logits.dtype == np.float16
    assert_close(logits[0], tiny(case, dtype="float16").logits(IDS[:16]), atol=0.03)


def test_bf16_becomes_fp32(exported, tmp_path):
    folder, report = exported("llama", "bfloat16")
    assert report.options["dtype"] == "fp32"
    assert_close(Runner(folder)([IDS])[0][0], tiny(dtype="bfloat16").logits())
    refusal = run("export", "onnx", tiny().path, tmp_path / "out", "--dtype", "bf16")
    assert refusal.code == 2
    assert "fp32" in refusal.err


def test_the_graph_is_standard_and_holds_a_tied_weight_once_and_untransposed(exported):
    folder, _ = exported("llama-tied")
    model = onnx.load(folder / "model.onnx")
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 23)]
    assert {node.domain for node in model.graph.node} == {""}
    data, module = (folder / "model.onnx.data").read_bytes(), tiny("llama-tied").module
    assert {data.count(weight.detach().numpy().tobytes()) for weight in module.parameters()} == {1}
    assert (folder / "model.onnx").stat().st_size < 50_000


def test_each_expert_multiplies_only_the_tokens_that_chose_it(exported, tmp_path):
    step = Runner(exported("mixtral")[0], enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    step([IDS])
    with open(step.session.end_profiling()) as file:
        products = [event["args"] for event in json.load(file) if event["args"].get("op_name") == "Gemm"]
    inputs = [each["input_type_shape"][0]["float"] for each in products]
    assert sum(rows for rows, width in inputs if width == WIDTH) == 3 * 2 * len(IDS)  # layers, active experts


def test_features_that_no_family_combines(tmp_path):
    model = weightcast.load(tiny("qwen3-moe").path)
    changes = [("quick-gelu", Rope(300.0, 8)), ("relu2", None), ("gelu-erf", Rope(900.0, 16))]
    layers = tuple(
        model.config.wiring.layer(
            replace(layer.attention, qkv_clip=1.5, rope=rope, window=5 + index),
            replace(layer.experts, expert=replace(layer.mlp, activation=activation), router=Router(renormalize=False)),
        )
        for index, (layer, (activation, rope)) in enumerate(zip(model.config.layers, changes, strict=True))
    )
    model = replace(model, config=replace(model.config, layers=layers))
    report = weightcast.export(model, tmp_path / "out", target="onnx", verify=True)
    assert any("no config.json" in note for note in report.notes)
    assert_close(Runner(tmp_path / "out")([IDS])[0][0], NumpySession(model).feed(IDS, all_logits=True))


def test_only_ropes_that_depend_on_the_length_have_a_caveat(exported):
    caveats = {case: " ".join(exported(case)[1].warnings) for case in CASES}
    assert f"exact up to {CONTEXT} tokens" in caveats.pop("llama-dynamic")
    assert not any(caveats.values())


def test_a_context_too_long_for_tables_is_refused(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=r'overrides=\{"max_position_embeddings"'):
        weightcast.export(tiny().path, tmp_path / "out", target="onnx", overrides={"max_position_embeddings": 10**9})


@pytest.mark.parametrize("case", ["llama", "phi3-longrope"])
def test_the_session_keeps_its_cache_and_rebuilds_it_for_longrope(case, exported, monkeypatch):
    monkeypatch.setattr("weightcast.engines.onnx_session._TOKENS_AT_ONCE", 7)
    session, model = OnnxSession(exported(case)[0], threads=1), tiny(case)
    assert_close(session.feed(IDS[:15], all_logits=True), model.logits(IDS[:15]))
    for length in (16, 17, 18):
        assert_close(session.feed(IDS[length - 1 : length]), model.logits(IDS[:length])[-1:])
    session.reset()
    assert_close(session.feed(IDS, all_logits=True), model.logits())
    for ids in ([], [VOCAB], [-1], [5] * CONTEXT):
        with pytest.raises(weightcast.InputError):
            session.feed(ids)


def genai_tokens(folder, ids, count=None):
    """Without a count, it goes on for as long as the folder says."""
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, **({"max_length": len(ids) + count} if count else {}))
    generator = genai.Generator(model, settings)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist(), genai.Tokenizer(model)


@pytest.mark.parametrize("case", [*FAMILIES, *CLASSIC])
def test_genai_runs_the_folder_as_it_is(case, exported):
    folder, _ = exported(case)
    tokens, tokenizer = genai_tokens(folder, IDS[:12], 4)
    assert len(tokens) > 12
    assert tokens[12:] == tiny(case).logits(tokens[:-1]).argmax(1)[11:].tolist()
    text = "The quick fox naps for 1234 seconds."
    assert tokenizer.encode(text).tolist() == weightcast.load(tiny(case).path).tokenizer.encode(text)


@pytest.mark.parametrize(("case", "config"), [("phi3-longrope", {}), ("llama", {"rope_scaling": LONGROPE | ORIGINAL})])
def test_genai_stops_before_longrope_makes_its_cache_stale(tmp_path, case, config):
    source = tiny(case, **config)
    assert not weightcast.export(source.path, tmp_path / "out", "onnx", verify=True).warnings
    tokens, _ = genai_tokens(tmp_path / "out", IDS[:12])
    assert len(tokens) == ORIGINAL["original_max_position_embeddings"]
    assert tokens[12:] == source.logits(tokens[:-1]).argmax(1)[11:].tolist()


def test_smollm2_gives_transformers_greedy_tokens_in_genai(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    weightcast.export(source, tmp_path / "out", target="onnx")
    prompt = "<|im_start|>user\nName 3 planets.<|im_end|>\n<|im_start|>assistant\n"
    ids = AutoTokenizer.from_pretrained(source).encode(prompt)
    module = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = module.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0].tolist()
    tokens, tokenizer = genai_tokens(tmp_path / "out", ids, 16)
    assert tokenizer.encode(prompt).tolist() == ids
    assert tokens == expected


def test_the_config_loads_in_transformers(exported):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(exported("llama-llama3")[0])
    assert config.rope_parameters == tiny("llama-llama3").module.config.rope_parameters | {"type": "llama3"}
    assert (config.dtype, config.eos_token_id) == (torch.float32, 2)


def test_exporting_needs_no_torch_and_running_switches_telemetry_off(tmp_path):
    script = """
import os, sys, weightcast
from weightcast.engines.onnx_session import OnnxSession
del os.environ["ORT_DISABLE_TELEMETRY"]
weightcast.export(sys.argv[1], sys.argv[2], target="onnx")
assert not {"torch", "onnxruntime"} & set(sys.modules)
OnnxSession(sys.argv[2])
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script, tiny().path, tmp_path / "out"], check=True)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    result = run("export", "onnx", tiny().path, tmp_path / "out")
    assert result.code == 2
    assert "[onnx]" in result.err
    assert not (tmp_path / "out").exists()

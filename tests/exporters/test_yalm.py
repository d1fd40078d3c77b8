import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import weightcast
from oracles.yalm_upstream import Aborted, Upstream, read
from support.cli import run
from support.models import CHAT_TEMPLATE, CONTEXT, IDS, VOCAB, tiny
from support.synthetic import CONFIGS, PLAIN, layer, model_for, random_model
from support.vocabularies import write_sentencepiece
from weightcast.canonical.features import features_of
from weightcast.canonical.generation import Generation
from weightcast.canonical.parts.experts import Experts
from weightcast.canonical.parts.mlp import Mlp
from weightcast.engines.forward import NumpySession
from weightcast.engines.native import NativeSession
from weightcast.readers.yalm.version1 import FEATURES

VERSION_1 = Path(__file__).parents[1] / "stable" / "version-1-yalm"
SPECIFICATION = (Path(__file__).parents[2] / "docs/reference/yalm.md").read_text(encoding="utf-8")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a model.yalm"


@pytest.mark.parametrize(
    "case", ["llama", "mistral", "mixtral", "llama-tied", "llama-narrow-heads", "llama-wide-heads"]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 2e-4), ("fp16", 2e-2)])
def test_upstream_computes_the_logits_of_transformers(out, case, dtype, tolerance):
    report = weightcast.export(tiny(case).path, out, "yalm", dtype=dtype)
    assert report.options["profile"] == "upstream" and not report.warnings
    np.testing.assert_allclose(Upstream(out).logits(IDS), tiny(case).logits(), atol=tolerance)


def test_upstream_takes_partial_rope_a_clamp_and_gelu(out):
    model = random_model(replace(PLAIN, layers=(layer(Mlp(19, "gelu-tanh"), qkv_clip=0.8),) * 2))
    weightcast.export(model, out, "yalm", dtype="fp32", profile="upstream")
    np.testing.assert_allclose(Upstream(out).logits(IDS), NumpySession(model).feed(IDS, True), atol=1e-4)


@pytest.mark.parametrize(("case", "config"), [("mistral-window", {}), ("mixtral", {"sliding_window": 7})], ids=str)
def test_a_window_gets_the_extended_profile_and_its_whole_context(out, case, config):
    source = tiny(case, **config)
    report = weightcast.export(source.path, out, "yalm", dtype="fp32")
    assert report.options["profile"] == "extended" and not report.warnings
    np.testing.assert_allclose(NativeSession(out).feed(IDS, all_logits=True), source.logits(), atol=3e-4)


def test_a_window_that_never_slides_fits_upstream(out):
    report = weightcast.export(tiny("mistral", sliding_window=CONTEXT).path, out, "yalm")
    assert report.options["profile"] == "upstream" and not report.warnings


def test_a_window_caps_the_context_if_upstream_is_asked_for(out):
    source = tiny("mistral-window")
    (warning,) = weightcast.export(source.path, out, "yalm", dtype="fp32", profile="upstream").warnings
    assert "11 tokens" in warning and 'profile="extended"' in warning
    assert Upstream(out).max_seq_len == 11
    np.testing.assert_allclose(Upstream(out).logits(IDS[:11]), source.logits(IDS[:11]), atol=2e-4)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (CONFIGS["post"], {"dtype": "fp32"}, "post-norm blocks"),
        (PLAIN, {}, "multiple of 16"),
        (PLAIN, {"dtype": "bf16"}, "bf16 weights"),
        (PLAIN, {"quant": "int8"}, "int8 weights"),
        (PLAIN.map(Mlp, lambda _: Experts(Mlp(3), 65, 2)), {"dtype": "fp32"}, "more than 64 experts"),
    ],
)
def test_what_upstream_would_misrun_makes_it_stop(out, config, options, reason):
    with pytest.raises(weightcast.UnsupportedError, match=reason):
        weightcast.export(random_model(config), out, "yalm", profile="upstream", **options)
    assert not list(out.parent.iterdir())
    report = weightcast.export(random_model(config), out, "yalm", **options)
    assert "extended" in report.notes[0] and reason in report.notes[0]
    assert [shlex.split(command)[:3] for command in report.usage] == [["weightcast", "run", str(out)]]
    with pytest.raises(Aborted, match=r"\+ext"):
        Upstream(out)


def test_the_refusal_names_the_drop_that_works(out):
    refused = run("export", "yalm", tiny("llama-llama3").path, out, "--profile", "upstream")
    assert refused.code == 2 and "--drop rope-scaling" in refused.err
    dropped = run("export", "yalm", tiny("llama-llama3").path, out, "--drop", "rope-scaling")
    assert dropped.code == 0 and "warning" in dropped.err and "-d cpu" in dropped.out
    np.testing.assert_allclose(Upstream(out).logits(IDS), tiny("llama").logits(), atol=2e-2)


def test_fp8_is_a_plain_cast_with_a_warning(out):
    model = random_model()
    report = weightcast.export(model, out, "yalm", dtype="fp8")
    assert "cannot run fp8" in report.warnings[0] and len(report.usage) == 1
    metadata, tensors, _ = read(out)
    assert metadata["dtype"] == "fp8" and tensors["model.norm.weight"].dtype == np.float32
    assert tensors["model.output.weight"].tobytes() == model.head.numpy().astype(ml_dtypes.float8_e5m2).tobytes()


def test_int8_is_within_half_a_step(out):
    model = random_model(PLAIN.map(Mlp, lambda _: Experts(Mlp(150), 2, 1)))
    weightcast.export(model, out, "yalm", quant="int8")
    _, tensors, _ = read(out)
    values, scales = (tensors[f"model.layers.0.mlp.experts.down.{kind}"] for kind in ("weight", "scale"))
    assert (values.dtype, scales.shape) == (np.int8, (2, 21, 3)) and (np.abs(values).max(axis=-1) == 127).all()
    steps = scales[1].repeat(64, axis=1)[:, :150]
    assert (np.abs(values[1] * steps - model["layers.0.mlp.experts.1.down.weight"].numpy()) <= 0.5001 * steps).all()
    assert tensors["model.layers.0.mlp.router.weight"].dtype == np.float32
    with pytest.raises(weightcast.InputError, match="dtype="):
        weightcast.export(model, out, "yalm", quant="int8", dtype="bf16", force=True)


def test_the_container_and_the_tokenizer(out):
    weightcast.export(random_model(generation=Generation(None, (0, 2))), out, "yalm", dtype="fp32")
    metadata, tensors, start = read(out)
    assert start % 64 == 0 and list(tensors)[-2:] == ["tokenizer.tokens", "tokenizer.json"]
    with safe_open(out, "numpy") as library:
        assert library.metadata() == metadata
    upstream = Upstream(out)
    assert (upstream.bos_token_id, upstream.eos_token_id) == (1, 0)
    assert upstream.tokens[2] == b"<|im_end|>" and upstream.tokens[-1] == b"" and len(upstream.tokens) == VOCAB
    assert {b" the", b"\n", b"\xff"} <= set(upstream.tokens) and upstream.tokens.count(b"\a") == 2
    expected = {"bos_id": 1, "eos_id": 2, "add_bos": False, "stop_ids": [0, 2], "chat_template": CHAT_TEMPLATE}
    assert json.loads(metadata["tokenizer_config"]) == expected


def test_sentencepiece_bytes_stay_spelled(out):
    processor = write_sentencepiece(out.with_name("tokenizer.model"))
    weightcast.export(model_for(out.with_name("tokenizer.model")), out, "yalm", dtype="fp32")
    pieces = [processor.id_to_piece(id).replace("▁", " ").encode() for id in range(processor.vocab_size())]
    assert Upstream(out).tokens == [*pieces, b"", b"", b""] and b"<0x00>" in pieces


def test_a_model_without_a_tokenizer_is_refused(out):
    with pytest.raises(weightcast.InputError, match="tokenizer="):
        weightcast.export(random_model(tokenizer=None), out, "yalm")


def test_the_specification_has_every_feature_and_key_of_version_1():
    listed = set(re.findall("`(.+?)`", SPECIFICATION.partition("Feature names:")[2].partition("\n\n")[0]))
    assert listed == set(FEATURES) == {name for config in CONFIGS.values() for name in features_of(config)}

    def keys(value):
        if isinstance(value, list):
            return keys(value[0])
        return {key: keys(inner) for key, inner in value.items()} if isinstance(value, dict) else None

    example = keys(json.loads(re.search("```json\n(.*?)```", SPECIFICATION, re.DOTALL)[1]))
    stored = keys(json.loads(read(VERSION_1 / "scaled.yalm")[0]["ext_config"]))
    mixture = keys(json.loads(read(VERSION_1 / "parallel.yalm")[0]["ext_config"]))
    stored["layers"]["mlp"] = mixture["layers"]["mlp"]
    assert stored == example

"""The C++ engine's arithmetic and its loader, through the Python binding."""

import json
import shutil
import struct

import numpy as np
import pytest

import weightcast
from support.exports import edit_safetensors
from support.models import CASES, CONTEXT, IDS, VOCAB, tiny
from support.synthetic import CONFIGS, random_model
from support.tools import ROOT
from weightcast.engines.forward import NumpySession
from weightcast.engines.native import NativeSession, available_kernels

LONG = (IDS * 4)[:150]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=3e-4)


def export(folder, source, **options):
    weightcast.export(source, folder / "model.yalm", "yalm", **options)
    return folder / "model.yalm"


def test_the_engine_is_built():
    assert available_kernels()[-1] == "portable"


@pytest.mark.parametrize("case", CASES)
def test_every_family_on_every_code_path_has_the_logits_of_transformers(tmp_path, case):
    source = tiny(case)
    path = export(tmp_path, source.path, dtype="fp32")
    expected = source.logits()
    for kernels in available_kernels():
        session = NativeSession(path, threads=2, kernels=kernels)
        close(session.feed(IDS, all_logits=True), expected)
        session.reset()
        session.feed(IDS[:12])
        close(np.concatenate([session.feed([id]) for id in IDS[12:]])[5:], expected[17:])  # LongRoPE switches at 16


@pytest.mark.parametrize(("stored", "dtype"), [("float16", "fp16"), ("bfloat16", "bf16")])
def test_half_precision_loses_nothing_but_the_rounding_of_the_weights(tmp_path, stored, dtype):
    source = tiny(dtype=stored)
    close(NativeSession(export(tmp_path, source.path, dtype=dtype)).feed(IDS, all_logits=True), source.logits())


def test_dynamic_rope_grows_past_the_declared_context(tmp_path):
    source = tiny("llama-dynamic", seed=2)  # A model of its own, as transformers keeps the grown frequencies.
    session = NativeSession(export(tmp_path, source.path, dtype="fp32"))
    assert session.context == 4 * CONTEXT
    close(session.feed(LONG, all_logits=True), source.logits(LONG))


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("options", [{"dtype": "fp32"}, {"dtype": "fp8"}, {"quant": "int8"}], ids=str)
def test_every_feature_at_ragged_sizes_across_batches_and_pages(tmp_path, name, options):
    model = random_model(CONFIGS[name])
    path = export(tmp_path, model, **options)
    expected = NumpySession(model if options.get("dtype") == "fp32" else weightcast.load(path)).feed(LONG, True)
    for kernels in available_kernels():
        session = NativeSession(path, threads=2, kernels=kernels)
        close(np.concatenate([session.feed(LONG[:146], True), session.feed(LONG[146:], True)]), expected)


def test_threads_do_not_change_a_bit(tmp_path):
    path = export(tmp_path, tiny("mixtral").path)
    one, five = (NativeSession(path, threads=threads) for threads in (1, 5))
    for ids in (IDS, IDS[:3], IDS[:1]):
        np.testing.assert_array_equal(one.feed(ids, True), five.feed(ids, True))


def test_bad_prompts_are_refused_and_leave_the_session_usable(tmp_path):
    path = export(tmp_path, random_model())
    session = NativeSession(path, context=10)
    for ids, message in (
        ([], "empty"),
        (IDS[:11], "11 tokens"),
        ([VOCAB], "not among"),
        ([-1], "not among"),
        ([2**32], "not among"),
    ):
        with pytest.raises(weightcast.InputError, match=message):
            session.feed(ids)
    close(session.feed(IDS[:10]), NativeSession(path).feed(IDS[:10]))
    for options, message in (({"context": 201}, "exceeds the model's 200"), ({"kernels": "cuda"}, "portable")):
        with pytest.raises(weightcast.InputError, match=message):
            NativeSession(path, **options)


def _set(key, value):
    return lambda tensors, metadata: metadata.update({key: value})


def _replace(old, new):
    return lambda tensors, metadata: metadata.update(ext_config=metadata["ext_config"].replace(old, new))


@pytest.mark.parametrize(
    ("profile", "damage", "message"),
    [
        ("version 1", _set("ext_version", "3"), "unknown ext_version '3'"),
        ("version 1", _set("ext_features", json.dumps(["telepathy"])), "unknown feature 'telepathy'"),
        ("version 1", _set("dtype", "fp4+ext"), "unknown dtype 'fp4'"),
        ("version 1", _replace('"silu"', '"mish"'), "unknown activation 'mish'"),
        ("version 1", _replace('"kv_heads":2', '"kv_heads":4'), "6 heads cannot share 4"),
        ("version 1", _replace('"window":null,', ""), "'window' is missing"),
        ("upstream", _set("dim", "22"), r"model.embed.weight is F32 \[331, 21\], but .* F32 \[331, 22\]"),
        ("upstream", _set("dtype", "fp16"), "but the metadata implies F16"),
        ("upstream", _set("n_layers", "0"), "n_layers: expected an integer"),
        ("upstream", _set("rotary_dim", "12"), "cannot rotate 12"),
        ("upstream", _set("norm_type", "layernorm"), "unknown norm_type"),
        ("upstream", lambda t, m: m.pop("n_heads"), "has no 'n_heads'"),
        ("upstream", lambda t, m: m.clear(), "not a .yalm file"),
        ("upstream", lambda t, m: t.pop("model.norm.weight"), "model.norm.weight is missing"),
        ("upstream", lambda t, m: t.update({"model.norm.bias": t["model.norm.weight"]}), "model.norm.bias no use"),
        ("upstream", lambda t, m: t["tokenizer.tokens"].fill_(65), "0 entries"),
        ("upstream", lambda t, m: t["model.layers.0.attn.wq.weight"].fill_(np.nan), "not finite"),
    ],
)
def test_an_inconsistent_or_unknown_file_is_refused(tmp_path, profile, damage, message):
    if profile == "upstream":
        path = export(tmp_path, random_model(), dtype="fp32", profile=profile)
    else:
        path = shutil.copy(ROOT / "tests" / "stable" / "version-1-yalm" / "scaled.yalm", tmp_path / "model.yalm")
    with edit_safetensors(path) as (tensors, metadata):
        damage(tensors, metadata)
    with pytest.raises(weightcast.InputError, match=message):
        NativeSession(path).feed(IDS)


def test_what_is_not_a_whole_file_is_named(tmp_path):
    path = export(tmp_path, random_model())
    whole = path.read_bytes()
    for content, message in (
        (b"", "not a .yalm file"),
        (b"<!DOCTYPE html><html>", "not a .yalm file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (struct.pack("<Q", 3) + b"{\xff}", "malformed JSON"),
        (whole[:100], "truncated"),
        (whole[:-1], "truncated"),
        (whole + b"\0", "but the file has"),
    ):
        path.write_bytes(content)
        with pytest.raises(weightcast.InputError, match=f"model.yalm: .*{message}"):
            NativeSession(path)
    with pytest.raises(weightcast.InputError, match="not a regular file"):
        NativeSession(tmp_path)

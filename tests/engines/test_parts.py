"""The parts and the int4 weights of version 2 of the extended .yalm, from the exporter through the C++ engine."""

import dataclasses
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open

import weightcast
from support.exports import edit_safetensors
from support.models import CASES, IDS, MORE_CASES, tiny
from support.parts import BASE, DELTA, LATENT, LATER_CONFIGS, MAMBA, attention
from support.synthetic import CONFIGS, PLAIN, PRE, random_model
from weightcast.canonical.features import features_of
from weightcast.canonical.parts.rope import Llama3Scaling, Rope
from weightcast.engines.forward import NumpySession
from weightcast.engines.native import NativeSession, available_kernels
from weightcast.exporters.yalm import version2

LONG = np.random.default_rng(0).integers(300, size=470).tolist()
"""Long enough for every ring of pages to wrap."""


def export(folder, source, **options):
    weightcast.export(source, folder / "model.yalm", "yalm", **options)
    return folder / "model.yalm"


def version_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata().get("ext_version")


def in_batches_and_steps(session, ids):
    cuts = [0, 3, len(ids) - 30, *range(len(ids) - 9, len(ids) + 1)]
    return np.concatenate([session.feed(ids[begin:end], True) for begin, end in itertools.pairwise(cuts)])


NOT_STORED = {
    **dict.fromkeys(("deepseek-v3.2", "glm-5"), "sparse-attention"),
    "deepseek-v4": "compressed-attention",
    "minimax-m3": "block-sparse-attention",
    **dict.fromkeys(("hunyuan", "hunyuan-moe"), "qk-norm-after-rope"),
    **dict.fromkeys(("qwen4", "qwen4-exp", "qwen4-moe"), "gated-streams"),
    "apertus": "xielu",
    "cohere2-moe": "averaged-shared-experts",
    "mimo-v2": "value-head-size",
    "nemotron-3-latent": "latent-experts",
}
"""The cases with a part that the format lacks, and its feature."""


@pytest.mark.parametrize("target", ["yalm", "onnx"])
@pytest.mark.parametrize("case", NOT_STORED)
def test_a_part_that_a_target_lacks_is_refused_by_name(tmp_path, case, target):
    with pytest.raises(weightcast.UnsupportedError, match=rf"\({NOT_STORED[case]}\)"):
        weightcast.export(tiny(case).path, tmp_path / "out", target)


@pytest.mark.parametrize("case", [case for case in MORE_CASES if case not in {*CASES, *NOT_STORED}])
def test_every_family_on_every_code_path_has_the_logits_of_transformers(tmp_path, case):
    source = tiny(case)
    path, expected = export(tmp_path, source.path, dtype="fp32", profile="extended"), source.logits()
    assert weightcast.load(path).config == weightcast.load(source.path).config
    first = 17 if "longrope" in repr(weightcast.load(path).config).lower() else 0  # It switches at 16.
    for kernels in available_kernels():
        session = NativeSession(path, threads=2, kernels=kernels)
        np.testing.assert_allclose(session.feed(IDS, all_logits=True), expected, atol=3e-4, rtol=1e-4)
        session.reset()
        in_steps = np.concatenate([session.feed([id]) for id in IDS])
        np.testing.assert_allclose(in_steps[first:], expected[first:], atol=3e-4, rtol=1e-4)


def test_the_configs_have_every_feature_and_the_file_every_field():
    found = {name for config in (CONFIGS | LATER_CONFIGS).values() for name in features_of(config)}
    assert found == set(version2.FEATURES)
    for part, keys in version2.KEYS.items():
        refused = {each.field for each in part.FEATURES if each.name not in version2.FEATURES and not each.value}
        assert {field.name for field in dataclasses.fields(part)} <= {*keys.split(), *refused}, part


@pytest.mark.parametrize("name", LATER_CONFIGS)
@pytest.mark.parametrize("options", [{"dtype": "fp32"}, {"quant": "int8"}], ids=str)
def test_every_part_at_ragged_sizes_across_batches_and_rings(tmp_path, name, options):
    model = random_model(LATER_CONFIGS[name])
    path = export(tmp_path, model, **options)
    assert version_of(path) == "2" and weightcast.load(path).config == model.config
    expected = NumpySession(weightcast.load(path) if "quant" in options else model).feed(LONG, True)
    for kernels in available_kernels():
        session = NativeSession(path, threads=2, kernels=kernels)
        np.testing.assert_allclose(in_batches_and_steps(session, LONG), expected, atol=1e-3)
        session.reset()
        np.testing.assert_allclose(session.feed(LONG[:300]), expected[299:300], atol=1e-3)


@pytest.mark.parametrize("name", [*CONFIGS, *LATER_CONFIGS])
def test_int4_verifies_and_runs_as_its_weights_do_in_floats(tmp_path, name):
    model = random_model((CONFIGS | LATER_CONFIGS)[name])
    path = export(tmp_path, model, quant="int4")
    assert weightcast.verify(path, model).steps["values"].status == "passed"
    expected = NumpySession(weightcast.load(path)).feed(LONG[:60], True)
    for kernels in available_kernels():
        errors = np.abs(NativeSession(path, threads=2, kernels=kernels).feed(LONG[:60], True) - expected)
        assert np.median(errors) < 0.04 * expected.std()  # Inputs are rounded to int8, which may tip a router.


@pytest.mark.parametrize("name", LATER_CONFIGS)
@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"quant": "int4"}], ids=str)
def test_threads_do_not_change_a_bit(tmp_path, name, options):
    path = export(tmp_path, random_model(LATER_CONFIGS[name]), **options)
    one, five = (in_batches_and_steps(NativeSession(path, threads=threads), LONG[:100]) for threads in (1, 5))
    np.testing.assert_array_equal(one, five)


@pytest.mark.parametrize(
    ("op", "after_one", "after_all"),
    [
        (attention(), 64 * 2 * 20, 512 * 2 * 20),
        (attention(window=9), 64 * 2 * 20, 256 * 2 * 20),
        (attention(chunk=65), 64 * 2 * 20, 320 * 2 * 20),
        (LATENT, 64 * (19 + 4), 512 * (19 + 4)),
        (MAMBA, 72 * 5 + 2 * 92, 72 * 5 + 2 * 92),
        (DELTA, 68 * 6 + 3 * 92, 68 * 6 + 3 * 92),
    ],
    ids=["full", "window", "chunk", "latent", "mamba2", "delta-net"],
)
def test_a_cache_holds_only_the_floats_that_its_op_needs(tmp_path, op, after_one, after_all):
    session = NativeSession(export(tmp_path, random_model(replace(BASE, layers=(PRE.layer(op),)))), threads=1)
    session.feed(LONG[:1])
    assert session.cache_bytes == 4 * after_one
    session.feed(LONG[1:])
    assert session.cache_bytes == 4 * after_all


def test_llama_3_scaling_with_a_sharp_step(tmp_path):
    model = random_model(PLAIN.map(Rope, lambda rope: replace(rope, scaling=Llama3Scaling(4.0, 32, 1.0, 1.0))))
    session = NativeSession(export(tmp_path, model, dtype="fp32"))
    np.testing.assert_allclose(session.feed(IDS), NumpySession(model).feed(IDS), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("hybrid", '"mamba2"', '"mamba3"', "mamba3"),
        ("hybrid", '"state_size"', '"novel":1,"state_size"', "unknown key '?novel"),
        ("hybrid", '"least_step":0.3,', "", "least_step"),
        ("hybrid", '"active_groups":2', '"active_groups":4', "4 of 3 groups"),
        ("hybrid", '"norm_groups":2', '"norm_groups":5', "equal groups"),
        ("attention", '"kv_layer":1', '"kv_layer":3', "layer 3 does not have"),
        ("recurrent", '"key_heads":2', '"key_heads":3', "cannot share 3"),
    ],
)
def test_both_readers_refuse_an_inconsistent_or_unknown_config(tmp_path, name, old, new, message):
    path = export(tmp_path, random_model(LATER_CONFIGS[name]), dtype="fp32")
    with edit_safetensors(path) as (_, metadata):
        metadata["ext_config"] = metadata["ext_config"].replace(old, new)
        json.loads(metadata["ext_config"])
    for read in (NativeSession, weightcast.load):
        with pytest.raises(weightcast.InputError, match=message):
            read(path)

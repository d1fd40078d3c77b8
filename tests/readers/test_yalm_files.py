import json
import shutil

import numpy as np
import pytest

import weightcast
from support.exports import edit_safetensors, foreign_copy
from support.models import CORPUS, IDS, tiny
from support.tools import ROOT
from weightcast.engines.forward import NumpySession

VERSION_1 = ROOT / "tests" / "stable" / "version-1-yalm" / "parallel.yalm"


@pytest.fixture
def upstream(tmp_path):
    """A file with nothing but what upstream's converter writes."""
    file = foreign_copy(tmp_path, "llama", "yalm")
    with edit_safetensors(file) as (tensors, metadata):
        del tensors["tokenizer.json"], metadata["tokenizer_config"]
    return file


@pytest.mark.parametrize("case", ["mixtral", "qwen3", "phi", "gemma3", "opt-350m", "phi3-longrope"])
def test_a_file_computes_what_transformers_does(case, tmp_path):
    model = weightcast.load(foreign_copy(tmp_path, case, "yalm", dtype="fp32"))
    np.testing.assert_allclose(NumpySession(model).feed(IDS, all_logits=True), tiny(case).logits(), atol=2e-4)
    assert model.tokenizer.encode(CORPUS) == weightcast.load(tiny(case).path).tokenizer.encode(CORPUS)
    assert (model.generation.stop_ids, model.warnings) == ((2,), ())


def test_upstreams_table_is_matched_longest_first(upstream):
    with edit_safetensors(upstream) as (tensors, _):
        table = bytes(tensors["tokenizer.tokens"].tolist()).split(b"\0")
    text, expected = f"{CORPUS} naïve<|im_end|>", [1]
    rest = text.encode()
    while rest:
        expected.append(
            max((id for id, entry in enumerate(table) if rest.startswith(entry)), key=lambda id: len(table[id]))
        )
        rest = rest[len(table[expected[-1]]) :]
    model = weightcast.load(upstream)
    assert model.tokenizer.encode(text) == expected
    assert model.tokenizer.decode(expected[1:]) == text
    assert "tokenizer=" in model.warnings[0]


def test_longest_match_is_a_known_limit_and_a_wrong_table_a_fault(upstream):
    step = weightcast.verify(upstream, tiny().path).steps["tokens"]
    assert (step.status, "longest match" in step.limits[0]) == ("passed", True)
    with edit_safetensors(upstream) as (tensors, _):
        tensors["tokenizer.tokens"][2] = ord("x")
    with pytest.raises(weightcast.VerificationError, match="token 0 is"):
        weightcast.verify(upstream, tiny().path)


def test_a_list_of_stop_ids_is_read_and_reported(upstream):
    with edit_safetensors(upstream) as (_, metadata):
        metadata |= {"eos_token_id": "[0, 7]", "bos_token_id": "None"}
    model = weightcast.load(upstream)
    assert (model.generation.bos_id, model.generation.stop_ids) == (None, (0, 7, 2))
    assert "crashes yalm" in model.warnings[1]


@pytest.mark.parametrize(
    ("key", "old", "new", "message"),
    [
        ("ext_version", "1", "3", "version 3"),
        ("ext_features", "rope-scaling", "alibi", "needs alibi"),
        ("ext_features", "rope-scaling", "post-norm", "disagree"),
        ("ext_config", '"qk_norm"', '"qk_nrom"', "lacks the key qk_norm"),
        ("ext_config", '"llama3"', '"llama4"', "Did you mean llama3"),
        ("ext_config", '"relu2"', "[]", "activation cannot be"),
        ("ext_config", "500.0", "null", "theta"),
        ("ext_config", "{", "[", "not valid JSON"),
        ("dtype", "fp16", "fp32", "is fp16, but must be fp32"),
        ("dtype", "fp16", "int3", "unknown dtype"),
        ("dtype", "fp16", "int4", "which version 1 of the extended profile lacks"),
        ("eos_token_id", "2", "5", "contradicts"),
    ],
    ids=json.dumps,
)
def test_refusals_name_their_cause(key, old, new, message, tmp_path):
    file = shutil.copy(VERSION_1, tmp_path / "model.yalm")
    with edit_safetensors(file) as (_, metadata):
        metadata[key] = metadata[key].replace(old, new)
    with pytest.raises(weightcast.InputError, match=message):
        weightcast.load(file)

"""Configs with more than one reading: each is read as transformers does, or is refused with advice that works."""

import json
import re

import numpy as np
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

import weightcast
from support.folders import GONE, assert_computes, copied, edit_json, edit_tensors
from support.models import CONTEXT, HEADS, IDS, ORIGINAL, families_of_transformers, reference_logits, tiny
from weightcast.app.loading import load

YARN = ORIGINAL | {"rope_type": "yarn", "factor": 8.0}


def modelled(source, **overrides):
    model = load(source, overrides=overrides)  # Its messages name flags.
    model.as_decoder()
    return model


def advice(message):
    """Each --set that a message offers."""
    pairs = re.findall(r"--set ([\w.]+)=(\S+?)[.,]?(?: |$)", str(message))
    return [{key: value if value[0].isalpha() and value != "null" else json.loads(value)} for key, value in pairs]


def refusal(source, match, **overrides):
    with pytest.raises(weightcast.InputError, match=match) as raised:
        modelled(source, **overrides)
    return raised.value


def transformers_logits(folder):
    return reference_logits(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), IDS)


def test_rope_scaling_beside_rope_parameters_is_refused_with_both_readings(tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", rope_scaling=YARN)
    meant, taken = advice(refusal(source, "beside rope_parameters"))
    assert_computes(source, tiny("llama-yarn").logits(), overrides=meant)
    assert_computes(source, transformers_logits(source), overrides=taken)


def test_set_adds_a_scaling_and_keeps_the_base():
    assert_computes(tiny().path, tiny("llama-yarn").logits(), overrides={"rope_scaling": YARN})


def test_yarn_that_reaches_past_the_context_is_warned_of(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT}
    (warning,) = modelled(tiny().path, rope_scaling=scaling).warnings
    assert warning.code == "yarn-context"
    model = modelled(tiny().path, rope_scaling=scaling, **advice(warning)[0])
    assert model.config.context == 4 * CONTEXT and not model.warnings


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
def test_null_removes_a_key_that_nothing_reads(section, tmp_path):
    source = copied(tmp_path)
    keys = {"rope_parameters": GONE, "rope_theta": 5000.0, section: YARN | {"attn_factor": 0.88}, "leftover": 1}
    edit_json(source / "config.json", **keys)
    (removal,) = advice(refusal(source, "attn_factor"))
    assert_computes(source, tiny("llama-yarn").logits(), overrides=removal | {"leftover": None})
    refusal(source, "no effect", **removal, never_there=None)


@pytest.mark.parametrize("family", families_of_transformers(), ids=lambda family: family.model_type)
def test_every_spelling_of_transformers_attribute_map_is_known(family):
    ours = {frozenset(pair) for pair in family.synonyms.items()}
    theirs = type(AutoConfig.for_model(family.model_type)).attribute_map.items()
    assert {frozenset(pair) for pair in theirs if not set(pair) & set(family.harmless)} <= ours


def test_a_synonym_wins_as_in_transformers(tmp_path):
    source = copied(tmp_path, "gpt2")
    edit_json(source / "config.json", num_attention_heads=HEADS // 2)
    assert assert_computes(source, transformers_logits(source)).config.layers[0].attention.heads == HEADS // 2
    refusal(source, "no effect", n_head=HEADS)


def test_gemma_with_two_activations_is_refused_with_both_readings(tmp_path):
    source = copied(tmp_path, "gemma")
    edit_json(source / "config.json", hidden_activation="silu")
    newer, older = advice(refusal(source, "two activations"))
    assert_computes(source, transformers_logits(source), overrides=newer)
    assert_computes(source, tiny("gemma", hidden_act="silu").logits(), overrides=older)


def test_keys_that_differ_by_layer_are_refused(tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", per_layer_config={"1": {"rms_norm_eps": 0.1}})
    refusal(source, "per_layer_config")


@pytest.mark.parametrize(("case", "key"), [("smollm3", "no_rope_layer"), ("granite", "multiplier")])
def test_another_family_does_not_pass_as_llama(case, key):
    refusal(tiny(case).path, key, model_type="llama")


def test_a_mistral_with_layer_types_is_written_as_ministral(tmp_path):
    source = copied(tmp_path, "ministral")
    edit_json(source / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    weightcast.export(source, tmp_path / "out", "hf")
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (written["model_type"], written["architectures"]) == ("ministral", ["MinistralForCausalLM"])
    assert_computes(source, transformers_logits(tmp_path / "out"))


def test_phi_3_says_that_it_has_no_attention_bias(tmp_path):
    weightcast.export(tiny("phi3").path, tmp_path / "out", "hf")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["attention_bias"] is False


@pytest.mark.parametrize("key", ["rope_theta", "rotary_emb_base", "rope_parameters.rope_theta"])
def test_set_reaches_the_rope_base_of_gpt_neox_under_each_name(key, tmp_path):
    source = copied(tmp_path, "gpt-neox")
    edit_json(source / "config.json", rotary_emb_base=5000.0)
    expected = tiny("gpt-neox", rotary_emb_base=77.0).logits()
    assert_computes(source, expected, overrides={key: 77.0})
    weightcast.export(source, tmp_path / "out", "hf", overrides={key: 77.0})
    np.testing.assert_allclose(transformers_logits(tmp_path / "out"), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}),
        ("dbrx", {"rope_parameters": GONE}),
        ("gpt-neox", {"rope_parameters": GONE, "rope_theta": 5000.0}),
        ("olmo3", {"rope_parameters": GONE, "rope_theta": 5000.0}),
    ],
)
def test_where_transformers_ignores_what_the_makers_meant_a_warning_says_so(case, keys, tmp_path):
    source = copied(tmp_path, case)
    edit_json(source / "config.json", **keys)
    assert [warning.code for warning in modelled(source).warnings] == ["transformers-differs"]


def test_falcon_as_its_own_code_saved_it(tmp_path):
    source = copied(tmp_path, "falcon-40b")
    gone = ("new_decoder_architecture", "num_ln_in_parallel_attn", "num_kv_heads", "num_attention_heads")
    early = {"model_type": "RefinedWeb", "architectures": ["RWForCausalLM"], "n_head": HEADS, "n_head_kv": 4}
    edit_json(source / "config.json", **dict.fromkeys(gone, GONE), **early)
    assert_computes(source, tiny("falcon-40b").logits())


@pytest.mark.parametrize("case", ["deepseek-v3", "glm4-moe"])
def test_the_layer_after_the_last_only_drafts_tokens(case, tmp_path):
    source, layers = copied(tmp_path, case), tiny(case).module.config.num_hidden_layers
    last, drafting = f"model.layers.{layers - 1}.", f"model.layers.{layers}."

    def with_one_more_layer(tensors):
        return tensors | {name.replace(last, drafting): each for name, each in tensors.items()}

    edit_tensors(source / "model.safetensors", with_one_more_layer)
    (warning,) = assert_computes(source, tiny(case).logits()).warnings
    assert warning.code == "text-model-only" and drafting in warning
    refusal(source, "has no place for", num_hidden_layers=layers - 1)

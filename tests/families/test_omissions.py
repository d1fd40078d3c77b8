"""Each test plants an omission that a developer might make, and sees it refused."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
from transformers import AutoConfig

import weightcast
from support.models import CASES, LONGROPE, MORE_CASES, families_of_transformers, tiny
from support.synthetic import PLAIN, random_model
from weightcast.app import registry
from weightcast.canonical.parts.attention import Attention
from weightcast.canonical.parts.base import Op
from weightcast.canonical.parts.mlp import Mlp
from weightcast.canonical.parts.tensor_spec import tensor
from weightcast.common.fields import Fields
from weightcast.families import llama
from weightcast.families.base.family import HARMLESS, UNMODELLED
from weightcast.families.rules import Draft, Key


@dataclass(frozen=True)
class LaterAttention(Attention):
    novelty: bool = False


@dataclass(frozen=True)
class LaterOp(Op):
    NAME, MIXES_TOKENS = "mlp", False

    def tensors(self, name, hidden_size):
        return ()


def later(attention, **changes):
    return LaterAttention(**attention.values(), **changes)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (PLAIN.map_attention(lambda each: later(each, novelty=True)), "LaterAttention.novelty of True"),
        (PLAIN.map(Mlp, lambda mlp: replace(mlp, activation="novel")), "Mlp.activation of novel"),
        (PLAIN.map(Mlp, lambda mlp: LaterOp()), "LaterOp"),
    ],
)
def test_what_no_feature_covers_is_refused_by_every_target(config, named, tmp_path):
    for target in registry.TARGETS:
        with pytest.raises(weightcast.UnsupportedError, match=f"No feature covers this model's {named}"):
            weightcast.export(random_model(config), tmp_path / "out", target)


def test_a_new_field_at_its_default_changes_no_stored_yalm(tmp_path):
    for name, config in (("old", PLAIN), ("new", PLAIN.map_attention(later))):
        weightcast.export(random_model(config), tmp_path / f"{name}.yalm", "yalm", profile="extended")
    assert (tmp_path / "old.yalm").read_bytes() == (tmp_path / "new.yalm").read_bytes()


def test_a_plan_that_leaves_a_tensor_unused_is_refused(tmp_path, monkeypatch):
    model, tensors = weightcast.load(tiny().path), Mlp.tensors
    extra = tensor("mlp.novelty", "weight", (192,), "other")
    monkeypatch.setattr(Mlp, "tensors", lambda *arguments: [*tensors(*arguments), extra])
    added = {f"layers.{index}.{extra.name}": model["final_norm.weight"].map(abs) for index in range(3)}
    novel = replace(model, config=replace(model.config), tensors=model.tensors | added)  # A config keeps its list.
    with pytest.raises(weightcast.UnsupportedError, match=r"trtllm has no place for layers\.0\.mlp\.novelty\.weight"):
        weightcast.export(novel, tmp_path / "out", "trtllm", tp=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("declare", "meant"),
    [
        (lambda: replace(llama.LLAMA, fixed={"atention.qkv_bias": True}), "unknown path atention.qkv_bias"),
        (lambda: Key("hidden", "hiden_size"), "Did you mean hidden_size"),
        (lambda: Draft({}).__setitem__("experts.router.scor", "sigmoid"), "Did you mean experts.router.score"),
    ],
)
def test_an_unknown_path_is_refused(declare, meant):
    with pytest.raises(weightcast.InputError, match=meant):
        declare()


SWITCHED_ON = [{"use_sliding_window": True, "sliding_window": 64, "layer_types": None}, {"rope_scaling": LONGROPE}]
"""Some keys count only beside these."""


def unaccounted_keys(family):
    defaults, known = AutoConfig.for_model(family.model_type), {*UNMODELLED, *HARMLESS, *family.harmless}
    known |= {usual for key, usual in family.synonyms.items() if key in defaults.to_dict()}
    tiny_configs = [values for model_type, values in (CASES | MORE_CASES).values() if model_type == family.model_type]
    for values in [defaults.to_dict(), *tiny_configs, *(defaults.to_dict() | each for each in SWITCHED_ON)]:
        fields = Fields(values, "config.json")
        with suppress(weightcast.InputError):
            family.read_config(fields)
        known |= fields.asked
    return {field.name for field in dataclasses.fields(defaults)} - known


@pytest.mark.parametrize("family", families_of_transformers(), ids=lambda family: family.model_type)
def test_every_key_of_transformers_is_read_or_listed_as_harmless(family):
    assert not unaccounted_keys(family)


def test_a_key_that_no_rule_reads_is_noticed():
    rules = [rule for rule in llama.LLAMA.rules if getattr(rule, "name", None) != "mlp_bias"]
    assert unaccounted_keys(replace(llama.LLAMA, rules=rules)) == {"mlp_bias"}

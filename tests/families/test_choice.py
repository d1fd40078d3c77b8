"""Which family a model is written as."""

from contextlib import suppress
from dataclasses import replace

import pytest
from transformers import AutoConfig

import weightcast
from support.models import CASES, MORE_CASES, tiny
from weightcast.canonical import rewrite
from weightcast.common.fields import Fields
from weightcast.exporters.hf.respelled import fit
from weightcast.families import family_for
from weightcast.families.base.lookup import built_in_families


def config_of(model_type, values):
    fields = Fields({"model_type": model_type, **values}, "config.json")
    return family_for(fields).read_config(fields)


@pytest.mark.parametrize("case", CASES | MORE_CASES)
def test_a_family_writes_its_own_models_and_refuses_others_in_our_own_words(case):
    model_type, values = (CASES | MORE_CASES)[case]
    config, written = config_of(model_type, values), {}
    for family in built_in_families():
        with suppress(weightcast.UnsupportedError):
            written[family.model_type] = family.write_config(config)
    assert model_type in written
    for keys in written.values():
        AutoConfig.for_model(**keys)  # It validates them.


@pytest.mark.parametrize("hint", [None, "llama"])
@pytest.mark.parametrize("case", ["gemma", "gemma2", "gemma3"])
def test_a_widely_served_family_is_preferred_to_one_that_needs_no_rewrite(case, hint):
    """Other formats store Gemma's gains whole, and Granite would take that as it is."""
    model = weightcast.load(tiny(case).path)
    assert fit(replace(rewrite.fold_norm_offset(model), family=hint))[1].model_type == model.family


@pytest.mark.parametrize(
    ("case", "model_type"),
    [
        *(("llama", "llama"), ("llama-biases", "llama"), ("mistral-window", "mistral"), ("mixtral", "mixtral")),
        *(("qwen2", "qwen2"), ("qwen3", "qwen3"), ("qwen3-moe", "qwen3_moe"), ("phi", "phi"), ("gpt2", "gpt2")),
        *(("granite4", "granite"), ("ministral", "ministral"), ("olmo", "olmo"), ("falcon-7b", "falcon")),
    ],
)
def test_a_model_of_no_known_family_goes_to_the_plainest(case, model_type):
    assert fit(replace(weightcast.load(tiny(case).path), family=None))[1].model_type == model_type

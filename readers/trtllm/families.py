"""Taking out what a class made its writer add, so that a Hugging Face family expresses the model again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.rewrite import with_norm_offset, without_neutral
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ...families import family_expressing

_GEMMAS = ("gemma", "gemma2", "gemma3_text")
_ERF_GELU = Coded("erf-gelu", "MPT's GELU is read in its own form, erf, though the engine computes the tanh form.")
_SHARED_CLASSES = ("gpt_neox", "olmo")
"""The families that the GPT and DBRX classes suggest, though they serve several."""
_REMOVALS: tuple[Callable[[Config], Config], ...] = (
    lambda config: config.map_attention(lambda attention: replace(attention, out_bias=False)),
    lambda config: config.map(Mlp, lambda mlp: replace(mlp, bias=False)),
    lambda config: config.map(Norm, lambda norm: replace(norm, bias=False)),
    lambda config: config.map(Norm, lambda norm: replace(norm, gain=False)),
)


def as_its_family_stores_it(model: DecoderModel) -> DecoderModel:
    if model.family in _GEMMAS:
        return with_norm_offset(model, True)
    if model.family == "mpt" and model.config.layers[0].mlp.activation == "gelu-tanh":
        config = model.config.map(Mlp, lambda mlp: replace(mlp, activation="gelu-erf"))
        return replace(model, config=config, warnings=(*model.warnings, _ERF_GELU))
    for form in _forms(model) if model.family in _SHARED_CLASSES else ():
        with suppress(UnsupportedError):
            return replace(form, family=family_expressing(form.config, model.family)[0].model_type)
    return model


def _forms(model: DecoderModel) -> Iterator[DecoderModel]:
    yield model
    yield with_norm_offset(model, True)
    for remove in _REMOVALS:
        if (plainer := without_neutral(model, remove(model.config))) is not model:
            model = plainer
            yield model

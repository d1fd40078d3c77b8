"""Finding the architecture under which llama.cpp computes a model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.rope import DynamicScaling, Rope
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from .architecture import Architecture
from .catalogue import ARCHITECTURES
from .statement import Misfit, Statement

_SMALL_EPSILON = 1e-5
_TANH_GELU = Coded(
    "gelu-approximated",
    "llama.cpp computes GELU by its tanh form, which is up to 0.0005 from this model's in each activation.",
)


class Fit(NamedTuple):
    architecture: Architecture
    model: DecoderModel
    """In the form that the architecture stores."""
    statement: Statement


def fit(model: DecoderModel) -> Fit:
    config, caveats = _nearest(model.config)
    model = rewrite.fold_norm_offset(replace(model, config=config))
    candidates = sorted(ARCHITECTURES, key=lambda each: model.family not in (each.name, *each.families))
    misfits: list[tuple[int, str]] = []
    for architecture, form in _trials(model, candidates):
        try:
            statement = architecture.state(form.config)
        except Misfit as misfit:
            misfits.append((len(architecture.differences(form.config)), f"{architecture.name}, {misfit}"))
        else:
            statement.caveats += caveats
            statement.keys |= architecture.projector_keys(model)
            return Fit(architecture, rewrite.untie(form) if architecture.head == "own" else form, statement)
    _, nearest = min(misfits, key=lambda misfit: misfit[0])
    raise UnsupportedError(f"llama.cpp has no architecture that computes this model. The nearest, {nearest}.")


def _trials(model: DecoderModel, candidates: list[Architecture]) -> Iterator[tuple[Architecture, DecoderModel]]:
    """Each with the model as it is; and then each with zeros for the biases that it cannot do without."""
    yield from ((architecture, model) for architecture in candidates)
    padded: dict[tuple[bool, ...], DecoderModel] = {}
    for architecture in candidates:
        qkv, out, mlp, head = needed = tuple(
            f"{kind}-bias" in architecture.needs for kind in ("qkv", "output", "mlp", "head")
        )
        if any(needed):
            if needed not in padded:
                padded[needed] = rewrite.with_zero_biases(model, qkv=qkv, out=out, mlp=mlp, head=head)
            yield architecture, padded[needed]


def _nearest(config: Config) -> tuple[Config, list[str]]:
    """The config with stand-ins for what no architecture has, and the cost of each."""
    caveats: list[str] = []
    if latent := config.find(LatentAttention):
        own, usual = latent.norm.eps, config.first(Norm).eps
        if own != usual and max(own, usual) <= _SMALL_EPSILON:  # As in GLM-5 and Kimi K2.5.
            config = config.map(LatentAttention, lambda each: replace(each, norm=replace(each.norm, eps=usual)))
            message = (
                f"llama.cpp normalises attention's latents with the model's epsilon of {usual:g}, as servers do. "
                f"transformers takes {own:g} there."
            )
            caveats.append(Coded("latent-epsilon", message))
    if any(mlp.activation == "gelu-erf" for mlp in config.find_all(Mlp)):
        config = config.map(Mlp, _with_tanh_gelu)
        caveats.append(_TANH_GELU)
    if dynamic := config.find(DynamicScaling):
        config = config.map(Rope, lambda rope: replace(rope, scaling=None) if rope.find(DynamicScaling) else rope)
        message = f"llama.cpp has no dynamic rope scaling, so it is exact for {dynamic.original_context:,} tokens only."
        caveats.append(Coded("dynamic-rope-lost", message))
    return config, caveats


def _with_tanh_gelu(mlp: Mlp) -> Mlp:
    return replace(mlp, activation="gelu-tanh") if mlp.activation == "gelu-erf" else mlp

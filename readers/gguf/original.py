"""From the model that llama.cpp computes back to the one that the file was made from, as far as the file tells."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.experts import Router
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.rope import YarnScaling
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ...common.fields import boolean, count, integer
from ...families import family_expressing
from ..base import Overrides
from .file import ModelFile

_WINDOW = "attention.sliding_window"
_YARN_TRUNCATE = "rope.scaling.yarn_truncate"
_GAINS_LESS_ONE = {"gemma", "gemma2", "gemma3", "nemotron", "minimax-m3", "step35"}
_GAINS_LESS_ONE |= {"qwen3next", "qwen35", "qwen35moe", "qwen4exp"}
_MAY_HAVE_LOST_A_WINDOW = ("llama", "starcoder2")


def _exact_gelu(config: Config) -> Config:
    return config.map(Mlp, lambda mlp: replace(mlp, activation="gelu-erf"))


def _deepseek(config: Config) -> Config:
    """The latents' norms have an epsilon of their own, and V2 picks a group by its best expert."""
    router = config.find(Router)
    if router and router.groups > 1 and router.score == "softmax" and not router.selection_bias:
        config = config.map(Router, lambda each: replace(each, group_score="best"))
    return config.map(LatentAttention, lambda latent: replace(latent, norm=replace(latent.norm, eps=1e-6)))


def _smooth_yarn(config: Config) -> Config:
    return config.map(YarnScaling, lambda scaling: replace(scaling, truncate=False))


_AS_PUBLISHED: dict[str, Callable[[Config], Config]] = {
    **dict.fromkeys(("falcon", "gptneox", "mpt"), _exact_gelu),
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa", "minicpm3"), _deepseek),
    "gpt-oss": _smooth_yarn,
}
"""Where llama.cpp only comes near what an architecture's models compute."""


def as_made(model: DecoderModel, file: ModelFile, overrides: Overrides) -> DecoderModel:
    if file.architecture in _GAINS_LESS_ONE:
        model = _with_gains_less_one(model)
    config = _with_ignored_window(model.config, file)
    if restore := _AS_PUBLISHED.get(file.architecture):
        config = restore(config)
    config = config.map(YarnScaling, lambda scaling: _yarn_as_stated(scaling, file))
    warnings = [warning for key, warning in _unsaid(file) if key not in overrides]
    model = replace(model, config=config, warnings=(*model.warnings, *warnings))
    with suppress(UnsupportedError):  # One architecture serves several families.
        model = replace(model, family=family_expressing(config, model.family)[0].model_type)
    return model


def _yarn_as_stated(scaling: YarnScaling, file: ModelFile) -> YarnScaling:
    """The converter records these for every architecture, though llama.cpp applies its own defaults to most."""
    return replace(
        scaling,
        beta_fast=file.switch("rope.scaling.yarn_beta_fast") or scaling.beta_fast,
        beta_slow=file.switch("rope.scaling.yarn_beta_slow") or scaling.beta_slow,
        truncate=file.keys.get(_YARN_TRUNCATE, boolean, scaling.truncate),
    )


def _with_gains_less_one(model: DecoderModel) -> DecoderModel:
    """DeltaNet's own norm has its gain whole."""
    offset = rewrite.with_norm_offset(model, True)
    config = offset.config.map(DeltaNet, lambda delta: replace(delta, norm=replace(delta.norm, offset=False)))
    whole = {spec.name: model[spec.name] for spec in config.tensors() if spec.module == "delta.gated_norm"}
    return replace(offset, config=config, tensors={**offset.tensors, **whole})


def _with_ignored_window(config: Config, file: ModelFile) -> Config:
    """Phi-3's files and ours name a window that llama.cpp does not apply. Ours end their context there."""
    if file.keys.prefix + _WINDOW in file.keys.asked or any(each.chunk for each in config.find_all(Attention)):
        return config
    window = file.keys.get(_WINDOW, integer, 0)
    config = replace(config, context=file.keys.get("windowed_context_length", count, config.context))
    return config.map_attention(lambda each: replace(each, window=window)) if 0 < window < config.context else config


def _unsaid(file: ModelFile) -> Iterator[tuple[str, str]]:
    """By the key that restores it, a warning about each thing that the model may have had and the file cannot say."""
    if file.architecture in _MAY_HAVE_LOST_A_WINDOW and _WINDOW not in file.keys:
        message = "The file stores no sliding window. If the model has one, as Mistral 7B v0.1 and StarCoder2 do,"
        yield "sliding_window", Coded("window-unknown", f"{message} add --set sliding_window=N.")
    if file.architecture == "deepseek2" and file.has("ffn_gate_inp.weight") and "expert_group_count" not in file.keys:
        message = "The file does not say whether experts are picked by group, so they are not. For DeepSeek V3 and R1,"
        yield "n_group", Coded("groups-unknown", f"{message} add --set n_group=8 --set topk_group=4.")
    if file.architecture == "gpt-oss" and _YARN_TRUNCATE not in file.keys:
        message = "The file cannot say that YaRN's ramp is not rounded, as in the published models, so that is assumed."
        yield (
            "rope_scaling.truncate",
            Coded("yarn-unknown", f"{message} Otherwise add --set rope_scaling.truncate=true."),
        )
    if file.architecture == "gptneox":
        message = "The file does not say which GELU the model has, so Pythia's exact one is assumed."
        yield "hidden_act", Coded("activation-unknown", f"{message} For GPT-NeoX-20B, add --set hidden_act=gelu_fast.")

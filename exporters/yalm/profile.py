"""Which profile a model gets, and why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ...canonical.config import Config
from ...canonical.features import FEATURES, features_of
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.mlp import Mlp
from ...common.coded import Coded
from ...common.errors import InputError, UnsupportedError
from ...quantization.schemes import SCHEMES, Scheme, offered_by
from ...tensors.dtypes import BY_NAME
from ..base import MissingFeatureError, option
from ..schemes import RoundingOptions

UPSTREAM_FEATURES = frozenset({"partial-rotary", "head-size", "qkv-clip", "experts", "gelu-tanh", "sliding-window"})
_MOST_UPSTREAM_EXPERTS = 64
_UPSTREAM_FP16_LANES = 16


@dataclass(frozen=True)
class YalmOptions(RoundingOptions):
    dtype: str | None = option(
        None, "Weight type; fp8 is a plain cast to e5m2. Default: fp16.", choices=("fp32", "fp16", "bf16", "fp8")
    )
    profile: str = option(
        "auto",
        "upstream runs on yalm too; extended takes every model. auto is upstream if all of the model fits it.",
        choices=("auto", "upstream", "extended"),
    )
    quant: str | None = option(
        None, "Store matrices as int8 (8.5 bits a weight) or int4 (4.5 bits).", choices=offered_by("yalm")
    )


@dataclass(frozen=True)
class Profile:
    name: Literal["upstream", "extended"]
    reason: str
    weights: str
    """A dtype's name, int8 or int4."""
    context: int
    caveats: tuple[str, ...] = ()

    @property
    def scheme(self) -> Scheme | None:
        return None if self.weights in BY_NAME else SCHEMES[self.weights]

    @property
    def runs_upstream(self) -> bool:
        return self.name == "upstream" and self.weights != "fp8"


def choose_profile(config: Config, options: YalmOptions) -> Profile:
    if options.quant and options.dtype:
        raise InputError(f"--quant {options.quant} leaves no matrix for --dtype {options.dtype}. Give one of the two.")
    weights = options.quant or options.dtype or "fp16"
    if options.profile == "extended":
        return Profile("extended", "it was asked for", weights, config.context)
    features = [name for name in features_of(config) if name not in UPSTREAM_FEATURES]
    obstacles = [*(FEATURES[name].description for name in features), *_other_obstacles(config, weights)]
    if options.profile == "auto" and _upstream_context(config) < config.context:
        obstacles.append("a context beyond the sliding window")
    if not obstacles:
        return _upstream(config, weights)
    reason = f"upstream yalm cannot run {'; '.join(obstacles)}"
    if options.profile == "auto":
        return Profile("extended", reason, weights, config.context)
    way_out = "Leave out --profile upstream to get the extended profile, which `weightcast run` takes."
    if len(features) == len(obstacles):
        raise MissingFeatureError("The upstream profile of yalm", features, way_out)
    raise UnsupportedError(f"The model does not fit the upstream profile: {reason}. {way_out}")


def _other_obstacles(config: Config, weights: str) -> Iterator[str]:
    if weights not in ("fp32", "fp16", "fp8"):
        yield f"{weights} weights"
    if any(experts.count > _MOST_UPSTREAM_EXPERTS for experts in config.find_all(Experts)):
        yield f"more than {_MOST_UPSTREAM_EXPERTS} experts"
    widths = [config.hidden_size, *(mlp.width for mlp in config.find_all(Mlp))]
    widths += [attention.heads * attention.head_dim for attention in config.find_all(Attention)]
    if weights == "fp16" and any(width % _UPSTREAM_FP16_LANES for width in widths):
        yield f"fp16 matrices whose width is no multiple of {_UPSTREAM_FP16_LANES} (--dtype fp32 fits)"


def _upstream_context(config: Config) -> int:
    """Upstream has no sliding window, so it is right only until the narrowest one starts to slide."""
    windows = (attention.window for attention in config.find_all(Attention) if attention.window)
    return min([config.context, *windows])


def _upstream(config: Config, weights: str) -> Profile:
    context = _upstream_context(config)
    caveats = []
    if context < config.context:
        caveats.append(
            Coded(
                "context-cut",
                "The upstream profile has no sliding window, so the context is capped at the window: "
                f"{context:,} tokens instead of {config.context:,}. --profile extended keeps it all.",
            )
        )
    if weights == "fp8":
        caveats.append(
            Coded(
                "yalm-upstream-fp8",
                "Upstream yalm's engine cannot run fp8, although its converter writes it; `weightcast run` can. "
                "--quant int8 is nearly as small and far more accurate.",
            )
        )
    return Profile("upstream", "the model fits it", weights, context, tuple(caveats))

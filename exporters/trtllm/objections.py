"""What classes hold fixed whatever their config says, and so would compute otherwise in silence."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...canonical.config import Config
from ...canonical.parts.experts import Experts
from ...canonical.parts.rope import LongRopeScaling, longrope_magnitude

FIXED_EPSILON = 1e-5
"""That of the RMS norms on q and k, and of some or all norms of the older classes."""


def fixed_epsilon(config: Config) -> Iterator[str]:
    if not math.isclose(config.wiring.norm.eps, FIXED_EPSILON):
        yield f"a norm epsilon of {config.wiring.norm.eps:g}, as it always uses {FIXED_EPSILON:g}"


def no_grouped_queries(config: Config) -> Iterator[str]:
    attention = config.layers[0].attention
    if attention.kv_heads != attention.heads:
        yield "fewer kv heads than heads"


def fixed_width(config: Config) -> Iterator[str]:
    if (width := config.layers[0].mlp.width) != 4 * config.hidden_size:
        yield f"an MLP width of {width}, as it always uses four times the hidden size"


def one_kind_of_positions(config: Config) -> Iterator[str]:
    attention = config.layers[0].attention
    if sum(map(bool, (config.embedding.learned_positions, attention.rope, attention.alibi))) != 1:
        yield "positions that are not exactly one of learned, rotary and ALiBi"


def derived_longrope_factor(config: Config) -> Iterator[str]:
    if scaling := config.find(LongRopeScaling):
        derived = longrope_magnitude(config.context / scaling.original_context, scaling.original_context)
        if not math.isclose(scaling.magnitude, derived, rel_tol=1e-6):
            yield f"a longrope attention factor of {scaling.magnitude:g}, as it derives {derived:g} from the context"


def opt(config: Config) -> Iterator[str]:
    if (config.final_norm is not None) != (config.wiring.placement == "pre"):
        yield "a final norm after post-norm blocks, or none after pre-norm blocks"


def gpt(config: Config) -> Iterator[str]:
    mlp = config.layers[0].mlp
    if mlp.gated and mlp.activation.startswith("relu"):
        yield f"a gated MLP with {mlp.activation}"


def gptj(config: Config) -> Iterator[str]:
    attention = config.layers[0].attention
    assert attention.rope
    if attention.rope.theta != 10000:
        yield f"a rope base of {attention.rope.theta:g}, as it always uses 10000"
    if int(attention.head_dim * (attention.rope.dims / attention.head_dim)) != attention.rope.dims:
        yield f"rope on {attention.rope.dims} of {attention.head_dim} channels, which it would round down"


def falcon(config: Config) -> Iterator[str]:
    alibi = config.layers[0].attention.alibi
    if alibi and not alibi.scaled:
        yield "ALiBi that is not under the attention scale"


def cohere(config: Config) -> Iterator[str]:
    attention = config.layers[0].attention
    if attention.qk_norm and attention.qk_norm_span != "each-head":
        yield "q and k norms with one gain for all heads"


def phimoe(config: Config) -> Iterator[str]:
    if (active := config.first(Experts).active) != 2:
        yield f"a sparse mixer that picks {active} experts, as it always picks 2"

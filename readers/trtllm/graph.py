"""What a class of TensorRT-LLM computes, and the parts that several classes make from the same keys."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.base import Op
from ...canonical.parts.embedding import Embedding, LmHead
from ...canonical.parts.experts import Experts, Router
from ...canonical.parts.mlp import Activation, Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.wiring import Wiring
from ...common import limits
from ...common.errors import InputError, UnsupportedError, suggestion
from ...common.fields import Fields, boolean, count, integer, number, text

_TANH_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "openai-gelu")
_PLAIN: dict[str, Activation] = {"silu": "silu", "relu": "relu", "squared-relu": "relu2"}
_PLAIN.update(dict.fromkeys(_TANH_GELUS, "gelu-tanh"))
GATED: dict[str, Activation] = {"swiglu": "silu", "fast-swiglu": "silu", "geglu": "gelu-tanh"}
"""These names split their input in two."""


@dataclass(frozen=True)
class Graph:
    config: Config
    family: str
    """The Hugging Face family that is likeliest to express it."""
    has_pipeline: bool = True
    keeps_gate_apart: bool = False
    """Whether a dense MLP has `fc` and `gate` even if its activation has a gated name."""
    embedding_axes: tuple[int, ...] = ()
    """If it always splits the embedding, the axes along which it can."""
    mlp_norm: str = "post_layernorm"
    rotates_neighbours: bool = False
    output_biases: Literal["copies", "summed", "first"] = "copies"
    """Each rank adds its copy after the ranks are summed; or before; or the loader zeroes all but the first."""


def decoder(fields: Fields, attention: Op, mlp: Op, wiring: Wiring, learned_positions: bool = False) -> Config:
    layers = fields.get("num_hidden_layers", count)
    limits.within(f"The layer count in {fields.origin}", layers, limits.LAYERS)
    embedding = Embedding(fields.get("vocab_size", count), learned_positions=learned_positions)
    context = fields.get("max_position_embeddings", count)
    stack = (wiring.layer(attention, mlp),) * layers
    final_norm = None if wiring.placement == "post" else wiring.norm
    return Config(fields.get("hidden_size", count), context, embedding, stack, final_norm, LmHead())


def ignoring(fields: Fields, key: str, value: object, used: object) -> None:
    """Refuse a key that the class passes over, if it states something else than the class uses."""
    if value != used:
        raise InputError(
            f"{fields.origin}: {fields.raw('architecture')} ignores {key} and uses {used}, "
            "and here that would change the model. Export it to another target."
        )


def heads(fields: Fields, *, own_kv_heads: bool = True, own_size: bool = True, bias: bool = False) -> Attention:
    """Attention without positions."""
    total = fields.get("num_attention_heads", count)
    plain_size = fields.get("hidden_size", count) // total
    kv_heads, size = fields.get("num_key_value_heads", count, total), fields.get("head_size", count, plain_size)
    if not own_kv_heads:
        ignoring(fields, "num_key_value_heads", kv_heads, total)
    if not own_size:
        ignoring(fields, "head_size", size, plain_size)
    return Attention(total, kv_heads, size, qkv_bias=bias, out_bias=bias)


def with_score_factor(fields: Fields, attention: Attention, factor: float) -> Attention:
    """Under fp8 by rows, a simpler class computes attention, and it has no such factor."""
    if factor == 1 or fields.section("quantization").raw("quant_algo") == "FP8_PER_CHANNEL_PER_TOKEN":
        return attention
    return replace(attention, scale=attention.score_scale * factor)


def rms_norm(fields: Fields) -> Norm:
    return Norm(eps=fields.get("norm_epsilon", number, 1e-5))


def layer_norm(fields: Fields, bias: bool = True) -> Norm:
    return Norm("layer", rms_norm(fields).eps, bias=bias)


def fixed_layer_norm(fields: Fields) -> Norm:
    """For classes that do not pass norm_epsilon on."""
    return replace(layer_norm(fields), eps=1e-5)


def partly_fixed_layer_norm(fields: Fields, bias: bool = True) -> Norm:
    """For classes that pass norm_epsilon on to only some norms."""
    ignoring(fields, "norm_epsilon in some norms", rms_norm(fields).eps, 1e-5)
    return layer_norm(fields, bias)


def _width(fields: Fields, key: str) -> int:
    return fields.get(key, count, 4 * fields.get("hidden_size", count))


def _activation(fields: Fields, known: dict[str, Activation]) -> Activation:
    name = fields.get("hidden_act", text, "gelu")
    if name not in known:
        raise InputError(f"{fields.origin}: hidden_act cannot be {name} in this model. {suggestion(name, known)}")
    return known[name]


def plain_mlp(fields: Fields, bias: bool, width: str = "intermediate_size") -> Mlp:
    """One `fc`, which is gated if the activation splits it."""
    activation = _activation(fields, _PLAIN | GATED)
    return Mlp(_width(fields, width), activation, gated=fields.raw("hidden_act") in GATED, bias=bias)


def fourfold_mlp(fields: Fields, bias: bool) -> Mlp:
    ignoring(fields, "intermediate_size", _width(fields, "intermediate_size"), 4 * fields.get("hidden_size", count))
    return plain_mlp(fields, bias)


def gated_mlp(fields: Fields, bias: bool = False, width: str = "intermediate_size") -> Mlp:
    return Mlp(_width(fields, width), _activation(fields, _PLAIN), bias=bias)


def mlp_or_experts(fields: Fields, bias_key: str = "mlp_bias", width: str = "intermediate_size") -> Mlp | Experts:
    bias = fields.get(bias_key, boolean, False)
    if not fields.section("moe").get("num_experts", integer, 0):
        return gated_mlp(fields, bias, width)
    if bias:
        raise UnsupportedError(f"{fields.origin}: experts with biases cannot be read. Use the original model.")
    return experts(fields, width)


def experts(fields: Fields, width: str = "intermediate_size") -> Experts:
    moe = fields.section("moe")
    expert = plain_mlp(fields, False, width)
    return Experts(expert, moe.get("num_experts", count), moe.get("top_k", count), _router(moe))


def _router(moe: Fields) -> Router:
    mode = moe.get("normalization_mode", integer, 1)
    if mode in (0, 1):
        return Router(renormalize=mode == 1)
    if mode == 2:
        return Router("sparse-mixer", renormalize=False, mixer_epsilon=moe.get("sparse_mixer_epsilon", number, 0.01))
    if mode not in (3, 4):
        raise InputError(f"{moe.origin}: moe.normalization_mode must be from 0 to 4, not {mode}.")
    groups = moe.get("device_limited_n_group", count)
    scale = moe.get("device_limited_routed_scaling_factor", number, 1.0)
    return Router(
        renormalize=mode == 4,
        groups=groups,
        active_groups=moe.get("device_limited_topk_group", count),
        group_score="best" if groups > 1 else "best-two",
        scale=1.0 if mode == 4 else scale,  # It renormalises last.
    )

"""What single architectures fix or spell in their own way."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.positions import QueryTemperature
from ...canonical.parts.rope import Rope, YarnScaling, yarn_magnitude
from ...common.fields import Fields, integer, list_of
from ...runtime_formats.gguf.writer import Value
from .rope import MAGNITUDE, ORIGINAL_CONTEXT, Scalings, state_rope
from .statement import Rule, Statement, only, require


def key(name: str, value: Callable[[Config], Value]) -> Rule:
    def rule(config: Config, statement: Statement) -> None:
        statement.keys[name] = value(config)

    return rule


def holds(condition: Callable[[Config], object], otherwise: str) -> Rule:
    return lambda config, statement: require(condition(config), otherwise)


def _sparse_layers(config: Config) -> list[bool]:
    return [layer.experts is not None for layer in config.layers]


def same_layers(config: Config, statement: Statement) -> None:
    only((tuple(map(type, layer.ops)) for layer in config.layers), "kinds of sublayer")


def mixers_differ(config: Config, statement: Statement) -> None:
    """The count of kv heads tells which layers have attention."""
    require(config.find(Attention), "needs a layer with attention")
    only(_sparse_layers(config), "kind of MLP")


def one_op_in_each_layer(config: Config, statement: Statement) -> None:
    require(all(len(layer.ops) == 1 for layer in config.layers), "has one sublayer in each layer")
    require(config.find(Attention), "needs a layer with attention")
    only((layer.experts is None for layer in config.layers if layer.find(Mlp)), "kind of MLP")
    statement.keys["attention.layer_norm_epsilon"] = float(config.first(Norm).eps)


def dense_layers_first(config: Config, statement: Statement) -> None:
    sparse, experts = _sparse_layers(config), config.first(Experts)
    require(sparse == sorted(sparse), "has its dense layers before those with experts")
    statement.keys["leading_dense_block_count"] = sparse.count(False)
    shared, rest = divmod(experts.shared.width if experts.shared else 0, experts.expert.width)
    require(not rest, "has shared experts as wide as the others")
    statement.keys["expert_shared_count"] = shared


def gemma_scales(wide_heads_at: int | None = None) -> Rule:
    """llama.cpp knows the 27B models, whose attention scale is not the usual one, by their number of layers."""

    def rule(config: Config, statement: Statement) -> None:
        attention, is_27b = config.first(Attention), len(config.layers) == wide_heads_at
        scalar = config.hidden_size // attention.heads if is_27b else attention.head_dim
        is_right = math.isclose(attention.score_scale, scalar**-0.5)
        require(is_right, f"scales attention as a query_pre_attn_scalar of {scalar} does")
        is_right = math.isclose(config.embedding.scale, config.hidden_size**0.5, rel_tol=1e-6)
        require(is_right, "scales embeddings by the root of their width")

    return rule


def granite_scales(config: Config, statement: Statement) -> None:
    attention = config.first(Attention)
    statement.keys |= {
        "embedding_scale": float(config.embedding.scale),
        "attention.scale": float(attention.score_scale),
        "residual_scale": float(config.wiring.scale),
        "logit_scale": 1 / config.head.scale,
        "rope.scaling.finetuned": attention.rope is not None,  # These architectures take it as the switch for rope.
    }


def query_temperature(config: Config, statement: Statement) -> None:
    if temperature := config.first(Attention).temperature:
        period = statement.keys.setdefault(ORIGINAL_CONTEXT, temperature.period)
        is_right = (temperature.period, temperature.offset) == (period, 0)
        require(is_right, "raises its queries at each multiple of rope's original context")
        statement.keys["attention.temperature_scale"] = float(temperature.strength)


def lite_queries(config: Config, statement: Statement) -> None:
    is_lite = len(config.layers) in (26, 27) or (len(config.layers), config.vocab_size) == (48, 128256)
    has_latent = config.first(LatentAttention).q_rank
    require(not (is_lite and has_latent), f"has no latent for queries in a model of {len(config.layers)} layers")


def latent_attention(config: Config, statement: Statement) -> None:
    """It runs as attention with one kv head, which is the latent."""
    latent, keys = config.first(LatentAttention), statement.keys
    keys |= {
        "attention.head_count": latent.heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": latent.q_rank or 0,
        "attention.kv_lora_rank": latent.kv_rank,
        "attention.key_length": latent.kv_rank + latent.rope.dims,
        "attention.value_length": latent.kv_rank,
        "attention.key_length_mla": latent.head_dim,
        "attention.value_length_mla": latent.value_dim,
    }
    scaling = latent.rope.scaling
    require(scaling is None or isinstance(scaling, YarnScaling), "has no rope scaling but YaRN")
    state_rope(latent.rope, Scalings(betas_by_flag=True), statement)
    # llama.cpp scales q and k each by magnitude * (1 + multiplier * ln(factor)).
    growth = math.sqrt(latent.score_scale * latent.head_dim**0.5) / latent.rope.magnitude
    if not math.isclose(growth, 1):
        require(isinstance(scaling, YarnScaling) and scaling.factor > 1, "scales attention only along with YaRN")
        assert isinstance(scaling, YarnScaling)
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * (growth - 1) / (yarn_magnitude(scaling.factor) - 1)
        keys[MAGNITUDE] = float(scaling.magnitude)  # With a multiplier, YaRN's usual magnitude is not applied.


def no_experts(config: Config, statement: Statement) -> None:
    """For an architecture that asks for their keys all the same."""
    statement.keys |= {
        "leading_dense_block_count": len(config.layers),
        "expert_feed_forward_length": config.first(Mlp).width,
        "expert_shared_count": 0,
    }


def averaged_shared_experts(config: Config, statement: Statement) -> None:
    experts = config.first(Experts)
    require(experts.averages or not experts.shared, "takes the mean of the shared and the routed experts")


def minicpm3(config: Config, statement: Statement) -> None:
    """Its latent is expanded before it is cached, and its scales are those of the published model."""
    latent = config.first(LatentAttention)
    scales = (config.embedding.scale, config.wiring.scale, config.head.scale)
    published = (12, 1.4 / len(config.layers) ** 0.5, 256 / config.hidden_size)
    require(
        np.allclose(scales, published, 1e-6), "has a scale_emb of 12, a scale_depth of 1.4 and a dim_model_base of 256"
    )
    require(latent.q_rank and not latent.scale, "has a latent for queries, and no scale of its own on attention")
    statement.keys |= {
        "attention.head_count": latent.heads,
        "attention.head_count_kv": latent.heads,
        "attention.q_lora_rank": latent.q_rank or 0,
        "attention.kv_lora_rank": latent.kv_rank,
        "attention.key_length": latent.head_dim,
        "attention.value_length": latent.value_dim,
    }
    state_rope(latent.rope, Scalings(longrope=True), statement)


def llama4_attention(config: Config, statement: Statement) -> None:
    """Every fourth layer has no rope and no chunks, and raises its queries instead."""
    experts = config.first(Experts)
    qk_norm = None if experts.count == 128 else Norm(eps=config.wiring.norm.eps, gain=False)
    require(config.wiring.norm.gain, "has gains in its norms")
    for attention in (layer.attention for layer in config.layers):
        turns = attention.rope is not None
        require(attention.chunk == (8192 if turns else None), "has chunks of 8,192 tokens in the layers with rope")
        wanted = None if turns else QueryTemperature(0.1, 8192, 1)
        require(attention.temperature == wanted, "has an attn_scale of 0.1 and a floor_scale of 8,192")
        require(attention.qk_norm == (qk_norm if turns else None), "has q and k norms unless there are 128 experts")
    del statement.keys["attention.sliding_window"]  # Here 0 would switch the chunks off.


def llama4_layers(config: Config, statement: Statement) -> None:
    sparse, experts = _sparse_layers(config), config.first(Experts)
    step = sparse.index(True) + 1
    require(sparse == [(index + 1) % step == 0 for index in range(len(sparse))], "has experts in every n-th layer")
    require(experts.shared == experts.expert, "has a shared expert as wide as the others")
    statement.keys["interleave_moe_layer_step"] = step


def stablelm_norms(config: Config, statement: Statement) -> None:
    norm = config.wiring.norm
    require(norm.bias, "has a bias in its norms")
    if qk_norm := only((layer.attention.qk_norm for layer in config.layers), "q and k norms"):
        is_right = qk_norm == replace(norm, bias=False) and config.first(Attention).qk_norm_span == "each-head"
        require(is_right, "has q and k norms with a gain for each head, and no bias")


def delta_net_layers(config: Config, statement: Statement) -> None:
    mixers_differ(config, statement)
    delta, attends = config.first(DeltaNet), [layer.find(Attention) is not None for layer in config.layers]
    period = attends.index(True) + 1
    require(
        attends == [(index + 1) % period == 0 for index in range(len(attends))], "has attention in every n-th layer"
    )
    require(delta.key_dim == delta.value_dim, "has DeltaNet keys as long as its values")
    statement.keys |= {
        "full_attention_interval": period,
        "attention.head_count_kv": config.first(Attention).kv_heads,
        "ssm.conv_kernel": delta.conv_width,
        "ssm.inner_size": delta.value_width,
        "ssm.state_size": delta.key_dim,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.group_count": delta.key_heads,
    }


def rope_sections(config: Config, statement: Statement) -> None:
    """Rope's pairs take turns among an image's three axes. Text has one position on all of them."""
    pairs = config.first(Rope).dims // 2
    statement.keys["rope.dimension_sections"] = np.array([(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0], np.int32)


def deepstack_layers(model: DecoderModel) -> dict[str, Value]:
    """Qwen3-VL's tower gives an image more embeddings, one for each of the first few layers."""
    tower = Fields(model.checkpoint.config if model.checkpoint else {}, "The config").section("vision_config")
    return {"n_deepstack_layers": len(tower.get("deepstack_visual_indexes", list_of(integer), (8, 16, 24)))}

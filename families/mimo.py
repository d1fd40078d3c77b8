"""MiMo-7B, which is Qwen 2 with a layer that drafts tokens, and MiMo-V2-Flash."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.rope import Rope, rotary_share
from ..common.errors import UnsupportedError
from ..common.fields import Fields, count, number
from . import deepseek, llama, qwen
from .base.family import Family
from .rules import FULL, SLIDING, Draft, Key, MlpLayerTypes, Requires, Rotary, changed, flag
from .rules.experts import by_frequency, grouped_sigmoid_routing
from .rules.rope_scaling import SHARE, rope_parameters
from .rules.window import flag_for_each_layer, layer_types

MIMO = replace(
    qwen.QWEN2,
    model_type="mimo",
    namings=[replace(llama.NAMES, left_out=r"model\.mtp_layers\.")],
    aliases=["MiMoForCausalLM"],
    ships_code=True,
    written_as=qwen.QWEN2,
)

THETA_KEYS = {FULL: "rope_theta", SLIDING: "swa_rope_theta"}


def as_in_transformers(fields: Fields) -> Fields:
    """Xiaomi's `sliding_window_size` does not count the query itself, and its `attention_chunk_size` is not used."""
    values: dict[str, Any] = {"attention_chunk_size": None}
    values["routed_scaling_factor"] = fields.get("routed_scaling_factor", number, 1.0)
    if size := fields.get("sliding_window_size", count, None):
        values["sliding_window"] = size + 1
    if fields.raw("rms_norm_eps") is None:
        values["rms_norm_eps"] = fields.get("layernorm_epsilon", number, 1e-5)
    return changed(fields, values)


class LocalLayers:
    """They have a window, sinks, twice the kv heads, and a rope of their own."""

    def read(self, fields: Fields, draft: Draft) -> None:
        is_local, kv_heads = self._local_layers(fields, draft["layers"]), fields.get("num_key_value_heads", count)
        window, value_dim = fields.get("sliding_window", count), fields.get("v_head_dim", count)
        same = {"head_dim": draft.head_dim, "v_head_dim": value_dim, "num_attention_heads": draft["attention.heads"]}
        for key, value in (same | {"num_key_value_heads": 2 * kv_heads}).items():
            if fields.get(f"swa_{key}", count, value) != value:
                raise UnsupportedError(f"{fields.origin}: transformers has no MiMo whose swa_{key} is not {value}.")
        by_type, rotary = fields.section("rope_parameters"), Rotary(partial=True)
        full, local = (rotary.rope(fields, [by_type.section(kind)], key, draft) for kind, key in THETA_KEYS.items())
        draft["attention.value_dim"] = None if value_dim == draft.head_dim else value_dim
        draft["attention.kv_heads"] = lambda layer: 2 * kv_heads if is_local[layer] else kv_heads
        draft["attention.window"] = lambda layer: window if is_local[layer] else None
        draft["attention.rope"] = lambda layer: local if is_local[layer] else full
        draft["attention.sinks"] = lambda layer: is_local[layer]

    def _local_layers(self, fields: Fields, layers: int) -> list[bool]:
        if types := layer_types(fields, layers, SLIDING, FULL):
            return [kind == SLIDING for kind in types]
        usual = [layer > 0 and (layer + 1) % 6 != 0 for layer in range(layers)]
        return flag_for_each_layer(fields, "hybrid_layer_pattern", layers) or usual

    def write(self, config: Config) -> Mapping[str, Any]:
        attentions = [layer.attention for layer in config.layers]
        by_type = {SLIDING if each.sinks else FULL: each for each in attentions}
        full, local = by_type.get(FULL, attentions[0]), by_type.get(SLIDING, attentions[0])
        kv_heads = full.kv_heads // 2 if full.sinks else full.kv_heads
        window = local.window or config.context
        ropes = {FULL: self._rope(full, config.context), SLIDING: self._rope(local, config.context)}
        return {
            "layer_types": [SLIDING if each.sinks else FULL for each in attentions],
            "hybrid_layer_pattern": [int(each.sinks) for each in attentions],
            "num_key_value_heads": kv_heads,
            "swa_num_key_value_heads": 2 * kv_heads,
            "swa_num_attention_heads": full.heads,
            "swa_head_dim": full.head_dim,
            **dict.fromkeys(("v_head_dim", "swa_v_head_dim"), full.value_head_dim),
            "sliding_window": window,
            "sliding_window_size": window - 1,
            "rope_parameters": ropes,
            **{key: ropes[kind]["rope_theta"] for kind, key in THETA_KEYS.items()},
            SHARE: ropes[FULL][SHARE],
            "layernorm_epsilon": config.wiring.norm.eps,
        }

    def _rope(self, attention: Attention, context: int) -> dict[str, Any]:
        rope = attention.rope or Rope(1e4, attention.head_dim)
        return rope_parameters(rope, context) | {SHARE: rotary_share(rope.dims, attention.head_dim)}


MIMO_V2_FLASH = Family(
    "mimo_v2_flash",
    "MiMoV2FlashForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 152576, "intermediate_size": 16384, "num_hidden_layers": 48, "max_position_embeddings": 131072}
    | {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "sliding_window": 129}
    | {"rope_theta": 5e6, "swa_rope_theta": 1e4, SHARE: 0.334, "attention_value_scale": 0.707}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"n_group": 1, "topk_group": 1, "norm_topk_prob": True},
    (
        *llama.ALL_BUT_ROPE,
        *flag("attention_bias", "attention.qkv_bias"),
        Key("attention_value_scale", "attention.value_scale", number, optional=True),
        LocalLayers(),
        Requires("rope_scaling", None),
        Requires("add_swa_attention_sink_bias", True, written=True),
        Requires("add_full_attention_sink_bias", False, written=True),
        Requires("n_shared_experts", None, also=[0]),
        grouped_sigmoid_routing(),
        MlpLayerTypes(by_frequency(dense=1)),
    ),
    [
        replace(names.having({"attn.sinks.weight": f"self_attn.{sinks}"}), left_out=r"model\.mtp\.")
        for names, sinks in zip(deepseek.EXPERT_NAMES, ("attention_sink_bias", "sinks"), strict=True)
    ],
    upgrade=as_in_transformers,
    ships_code=True,
    synonyms={"num_local_experts": "n_routed_experts"},
)

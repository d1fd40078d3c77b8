"""Gemma 4: full layers with heads of their own, shared keys and values, per-layer embeddings, and experts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.experts import Experts
from ..canonical.parts.layer import Layer
from ..canonical.parts.layer_inputs import LayerInputGate
from ..canonical.parts.mlp import Mlp
from ..canonical.parts.rope import LinearScaling, Rope, rotary_share
from ..common.errors import UnsupportedError
from ..common.fields import Fields, boolean, count, integer, number, text
from . import gemma, llama
from .base.family import Family
from .base.wrapper import WITHIN, Wrapper
from .naming import Naming
from .rules import FULL, SLIDING, Activation, Draft, Key, OnlyWith, Requires, layer_types, positive
from .rules.rope_scaling import SHARE

ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, SHARE: 0.25},
}


def types_stated(fields: Fields, layers: int) -> list[str]:
    """The last layer is a full one, whatever the config says."""
    types = layer_types(fields, layers, SLIDING, FULL) or [SLIDING if (i + 1) % 6 else FULL for i in range(layers)]
    return [*types[:-1], FULL]


def types_of(config: Config) -> list[str]:
    """A window as long as the context is none, and leaves only the rope to go by."""
    attentions = [layer.attention for layer in config.layers]
    return [SLIDING if each.window or each.rope != attentions[-1].rope else FULL for each in attentions]


class Heads:
    """Windowed and full layers differ in their heads and their rope."""

    def read(self, fields: Fields, draft: Draft) -> None:
        types, window = types_stated(fields, draft["layers"]), fields.get("sliding_window", count)
        one_projection = fields.get("attention_k_eq_v", boolean, False)
        own = self._own_keys(fields, types, one_projection)
        sizes = [each.get("head_dim", count, draft.head_dim) for each in own]
        kv_heads = [each.get("num_key_value_heads", count, draft["attention.kv_heads"]) for each in own]
        by_type = fields.section("rope_parameters")
        ropes = [_rope(by_type.section(kind), size) for kind, size in zip(types, sizes, strict=True)]
        draft["attention.head_dim"], draft["attention.kv_heads"] = sizes.__getitem__, kv_heads.__getitem__
        draft["attention.rope"] = ropes.__getitem__
        draft["attention.window"] = lambda layer: window if types[layer] == SLIDING else None
        draft["attention.v_from_k"] = lambda layer: one_projection and types[layer] == FULL

    def _own_keys(self, fields: Fields, types: list[str], one_projection: bool) -> list[Fields]:
        """What each layer has in place of the config's head size and kv heads."""
        full = {"head_dim": fields.get("global_head_dim", count)}
        if (kv_heads := fields.get("num_global_key_value_heads", count, None)) and one_projection:
            full["num_key_value_heads"] = kv_heads
        if "per_layer_config" not in fields:
            return [Fields(full if kind == FULL else {}, fields.origin) for kind in types]
        listed = fields.section("per_layer_config")
        by_layer = {str(key).lstrip("0") or "0": listed.section(key) for key in listed.values}
        for key, each in by_layer.items():
            if not key.isdecimal() or set(each.values) - {"head_dim", "num_key_value_heads"}:
                raise UnsupportedError(f"{fields.origin}: {each.prefix[:-1]} may only set a layer's heads.")
        return [by_layer.get(str(layer), Fields({}, fields.origin)) for layer in range(len(types))]

    def write(self, config: Config) -> Mapping[str, Any]:
        types = types_of(config)
        full = config.layers[-1].attention
        local = config.layers[types.index(SLIDING)].attention if SLIDING in types else full
        values = {
            "layer_types": types,
            "sliding_window": local.window or config.context,
            "head_dim": local.head_dim,
            "num_key_value_heads": local.kv_heads,
            "global_head_dim": full.head_dim,
            "num_global_key_value_heads": full.kv_heads,
            "attention_k_eq_v": full.v_from_k,
            "rope_parameters": {SLIDING: _rope_keys(local.first(Rope)), FULL: _rope_keys(full.first(Rope))},
        }
        if full.kv_heads != local.kv_heads and not full.v_from_k:  # Then only this key can say so.
            own = {"head_dim": full.head_dim, "num_key_value_heads": full.kv_heads}
            values["per_layer_config"] = {str(layer): own for layer, kind in enumerate(types) if kind == FULL}
        return values


def _rope(section: Fields, head_dim: int) -> Rope:
    """Proportional rope spreads its frequencies over the whole head, and then leaves out the slowest."""
    kind, theta = section.get("rope_type", text), section.get("rope_theta", positive)
    share, factor = section.get(SHARE, positive, 1.0), section.get("factor", positive, 1.0)
    if share > 1 or (kind != "proportional" and (kind, share, factor) != ("default", 1, 1)):
        raise UnsupportedError(f"{section.origin}: {section.prefix[:-1]} must be default or proportional rope.")
    scaling = LinearScaling(factor) if factor != 1 else None
    return Rope(theta, head_dim, scaling, still_pairs=head_dim // 2 - int(share * head_dim // 2))


def _rope_keys(rope: Rope) -> dict[str, Any]:
    factor = {"factor": rope.scaling.factor} if isinstance(rope.scaling, LinearScaling) else {}
    if not rope.still_pairs and not factor:
        return {"rope_type": "default", "rope_theta": rope.theta}
    share = rotary_share(rope.dims - 2 * rope.still_pairs, rope.dims)
    return {"rope_type": "proportional", "rope_theta": rope.theta, SHARE: share, **factor}


class SharedKeys:
    """The last layers read the keys and values of the last other layer of their type, and may have a wider MLP."""

    def read(self, fields: Fields, draft: Draft) -> None:
        types, width = types_stated(fields, draft["layers"]), draft["mlp.width"]
        first = len(types) - fields.get("num_kv_shared_layers", integer, 0)
        sources = {kind: layer for layer, kind in enumerate(types) if layer < first}
        if sources.keys() != set(types):
            raise UnsupportedError(
                f"{fields.origin}: num_kv_shared_layers leaves a type of layer with no keys to read."
            )
        draft["attention.kv_layer"] = lambda layer: sources[types[layer]] if layer >= first else None
        if fields.get("use_double_wide_mlp", boolean, False):
            draft["mlp.width"] = lambda layer: 2 * width if layer >= first else width

    def write(self, config: Config) -> Mapping[str, Any]:
        first, last = (_dense(config.layers[index]).width for index in (0, -1))
        return {
            "intermediate_size": first,
            "num_kv_shared_layers": sum(layer.attention.kv_layer is not None for layer in config.layers),
            "use_double_wide_mlp": first != last,
        }


def _dense(layer: Layer) -> Mlp:
    return (layer.experts and layer.experts.shared) or layer.mlp


class Extras:
    """Experts beside the MLP, which is then their shared expert, and per-layer embeddings."""

    def read(self, fields: Fields, draft: Draft) -> None:
        has_experts = fields.get("enable_moe_block", boolean, False)
        if has_experts:
            for rule in EXPERTS:
                rule.read(fields, draft)
        draft["ops"] = (Attention, Experts if has_experts else Mlp)
        if width := fields.get("hidden_size_per_layer_input", integer, 0):
            if fields.get("vocab_size_per_layer_input", count) != draft["embedding.vocab_size"]:
                raise UnsupportedError(f"{fields.origin}: vocab_size_per_layer_input must be the vocab_size.")
            draft["embedding.layer_inputs.width"] = draft["input.width"] = width
            draft["input.activation"] = draft["mlp.activation"]
            draft["ops"] += (LayerInputGate,)

    def write(self, config: Config) -> Mapping[str, Any]:
        inputs = config.embedding.layer_inputs
        return {
            "enable_moe_block": config.find(Experts) is not None,
            **OnlyWith(Experts, EXPERTS).write(config),
            "hidden_size_per_layer_input": inputs.width if inputs else 0,
            "vocab_size_per_layer_input": config.vocab_size,
        }


def with_unread_keys_left_out(naming: Naming, config: Config) -> Naming:
    """The published checkpoints have k and v for the layers that share them too. transformers ignores those."""
    sharing = [str(index) for index, layer in enumerate(config.layers) if layer.attention.kv_layer is not None]
    unread = rf"layers\.({'|'.join(sharing)})\.self_attn\.[kv]_(proj|norm)\.(weight|bias)"
    return replace(naming, buffers=f"{naming.buffers}|{unread}")


EXPERTS = (
    Key("num_experts", "experts.count"),
    Key("top_k_experts", "experts.active"),
    Key("moe_intermediate_size", "experts.expert.width"),
)
NAMES = gemma.NAMES.having(
    {
        "layer_inputs.table": "embed_tokens_per_layer",
        "layer_inputs.projection": "per_layer_model_projection",
        "layer_inputs.norm": "per_layer_projection_norm",
        "input.gate": "per_layer_input_gate",
        "input.out": "per_layer_projection",
        "input_out_norm": "post_per_layer_input_norm",
        "gain.weight": "layer_scalar",
        **llama.shared_expert("mlp"),
        "mlp.shared_norm": "pre_feedforward_layernorm",
        "mlp.shared_out_norm": "post_feedforward_layernorm_1",
        "mlp.routed_norm": "pre_feedforward_layernorm_2",
        "mlp.routed_out_norm": "post_feedforward_layernorm_2",
        "mlp.router": "router.proj",
        "mlp.router_norm.weight": "router.scale",
        "mlp.expert_scales.weight": "router.per_expert_scale",
        **dict.fromkeys(("mlp.experts.gate", "mlp.experts.up"), "experts.gate_up_proj"),
        "mlp.experts.down": "experts.down_proj",
    }
)
SEPARATE_EXPERTS = [NAMES.having(llama.expert_modules(stem)) for stem in ("experts", "moe.experts")]
"""Quantised experts are a module for each matrix. Some tools have them where vLLM holds them."""
TOWERS = r"(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio)\."
WITH_VISION = Wrapper("gemma4", "Gemma4ForConditionalGeneration", [WITHIN], TOWERS)

GEMMA4 = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    gemma.LATER_DEFAULTS
    | {"vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072, "sliding_window": 512}
    | {"global_head_dim": 512, "rope_parameters": ROPES}
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144},
    (
        *gemma.BLOCK,
        Activation("hidden_activation"),
        Key("final_logit_softcapping", "head.soft_cap", number, optional=True),
        Requires("use_bidirectional_attention", None, also=["vision"]),  # which is among an image's tokens only
        Requires("rope_scaling", None),
        Heads(),
        SharedKeys(),
        Extras(),
    ),
    WITH_VISION.with_wrapped(
        *(replace(names, adapt=with_unread_keys_left_out) for names in (NAMES, *SEPARATE_EXPERTS))
    ),
    {"wiring.output_norms": True, "wiring.layer_gain": True}
    | {"attention.scale": 1.0, "attention.qk_norm": True, "attention.v_norm.gain": False}
    | {f"experts.{path}": True for path in ("shared", "branch_norm", "router.norm", "router.expert_scales")},
    wrapper=WITH_VISION,
)

"""Llama 4: most layers have rope and attend within chunks, and the others have neither."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.experts import Experts
from ..canonical.parts.mlp import Mlp
from ..canonical.parts.norm import Norm
from ..canonical.parts.positions import QueryTemperature
from ..common.fields import Fields, boolean, count, integer, list_of, number
from . import llama
from .base.family import Family
from .base.wrapper import BESIDE, Wrapper
from .naming import Naming
from .naming.steps import InterleaveRope, Transpose
from .rules import FULL, Draft, ExpertLayers, Rotary, layer_types
from .rules.rope_by_layer import RopeLayers, has_rope

CHUNKED = "chunked_attention"


class LayerKinds:
    """The layers with rope may have weightless norms on q and k, and those without it a query temperature."""

    def read(self, fields: Fields, draft: Draft) -> None:
        ropes = [has_rope(fields, layer) for layer in range(draft["layers"])]
        types = layer_types(fields, len(ropes), CHUNKED, FULL) or [CHUNKED if each else FULL for each in ropes]
        chunk = fields.get("attention_chunk_size", count, None)
        draft["attention.chunk"] = lambda layer: chunk if types[layer] == CHUNKED else None
        if fields.get("use_qk_norm", boolean, False):
            # transformers applies it after rope. That is the same, since rope changes no length.
            norm = Norm(eps=draft["norm.eps"], gain=False)
            draft["attention.qk_norm"] = lambda layer: norm if ropes[layer] else None
        if fields.get("attn_temperature_tuning", _switch, False):
            temperature = QueryTemperature(fields.get("attn_scale", number), fields.get("floor_scale", count), offset=1)
            draft["attention.temperature"] = lambda layer: None if ropes[layer] else temperature

    def write(self, config: Config) -> Mapping[str, Any]:
        attentions, temperature = [layer.attention for layer in config.layers], config.find(QueryTemperature)
        return {
            "layer_types": [CHUNKED if each.chunk else FULL for each in attentions],
            "attention_chunk_size": next((each.chunk for each in attentions if each.chunk), config.context),
            "use_qk_norm": any(each.qk_norm for each in attentions),
            "attn_temperature_tuning": temperature is not None,
            **({"attn_scale": temperature.strength, "floor_scale": temperature.period} if temperature else {}),
        }


def _switch(value: Any) -> bool:
    """The first configs say 4 for true."""
    return bool(value) if isinstance(value, int) else boolean(value)


class ExpertsOrMlp:
    """`intermediate_size` is the width of each expert, the shared one included."""

    def read(self, fields: Fields, draft: Draft) -> None:
        step, total = fields.get("interleave_moe_layer_step", count), draft["experts.count"]
        sparse = fields.get("moe_layers", list_of(integer), range(step - 1, draft["layers"], step))
        draft["experts.count"] = lambda layer: total if layer in sparse else None
        draft["experts.expert.width"] = draft["experts.shared.width"] = draft["mlp.width"]
        draft["mlp.width"] = fields.get("intermediate_size_mlp", count)

    def write(self, config: Config) -> Mapping[str, Any]:
        experts, dense = config.find(Experts), config.first(Mlp)
        sparse = [index for index, layer in enumerate(config.layers) if layer.experts]
        return {
            "intermediate_size": (experts.expert if experts else dense).width,
            "intermediate_size_mlp": dense.width,
            "moe_layers": sparse,
            "interleave_moe_layer_step": sparse[0] + 1 if sparse else len(config.layers) + 1,  # vLLM goes by this.
        }


def in_feed_forward(naming: Naming) -> Naming:
    naming = naming.having({"mlp.router": "mlp.router"} | llama.shared_expert("mlp.shared_expert"), InterleaveRope())
    return naming.having({module: name.replace("mlp.", "feed_forward.") for module, name in naming.modules.items()})


WITH_VISION = Wrapper("llama4", "Llama4ForConditionalGeneration", [BESIDE], r"(vision_model|multi_modal_projector)\.")
KINDS = {kind: kind for kind in ("default", "linear", "dynamic", "llama3")}
"""The other scalings change lengths, which the norms after rope would undo."""

LLAMA4 = Family(
    "llama4_text",
    "Llama4ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 202048, "hidden_size": 5120, "intermediate_size": 8192, "intermediate_size_mlp": 16384}
    | {"num_hidden_layers": 48, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    | {"max_position_embeddings": 131072, "rope_theta": 5e5, "rms_norm_eps": 1e-5, "attention_chunk_size": 8192}
    | {"num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1}
    | {"use_qk_norm": True, "attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1},
    (
        *llama.ALL_BUT_ROPE,
        Rotary(kinds=KINDS),
        *llama.ATTENTION_BIAS,
        RopeLayers(),
        LayerKinds(),
        ExpertLayers(("num_local_experts",)),
        ExpertsOrMlp(),
    ),
    WITH_VISION.with_wrapped(
        in_feed_forward(llama.STACKED_EXPERTS).having({}, Transpose(("mlp.experts.gate", "mlp.experts.down"))),
        in_feed_forward(llama.SEPARATE_EXPERTS),  # as quantisers save them
    ),
    {"experts.router.score": "sigmoid", "experts.router.renormalize": False, "experts.router.weighs_inputs": True},
    harmless=["router_jitter_noise"],  # never read
    wrapper=WITH_VISION,
)

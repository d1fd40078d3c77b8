"""DeepSeek V2's class: its latent attention, and its one dense layer before the experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.norm import Norm
from ...canonical.parts.rope import YarnScaling, yarn_magnitude
from ...canonical.parts.wiring import Wiring
from .keys import moe


def objections(config: Config) -> Iterator[str]:
    latent, router = config.first(LatentAttention), config.first(Experts).router
    first, *others = config.layers
    if first.experts or len(set(others)) != 1 or first.ops[0] != others[0].ops[0]:
        yield "any layers but one with an MLP and then equal ones with experts"
    if config.final_norm is None or {Wiring.of(layer) for layer in config.layers} != {Wiring(config.final_norm)}:
        yield "layers that differ in their norms"
    if latent.norm != Norm(eps=latent.norm.eps):
        yield "norms on the latents other than RMSNorm"
    if latent.value_dim != latent.plain_dim:
        yield f"value heads of {latent.value_dim} channels beside keys with {latent.plain_dim} that do not rotate"
    if _yarn(config).factor <= 1 and not math.isclose(_on_all_channels(latent), 1):
        yield "an attention scale of its own without yarn"
    if router.groups > 1 and router.group_score != "best":
        yield "groups that are picked by their two best experts"
    if router.renormalize and router.scale != 1:
        yield "a scale on renormalised experts, as it would renormalise last"


def keys(config: Config) -> dict[str, Any]:
    latent, experts, yarn = config.first(LatentAttention), config.first(Experts), _yarn(config)
    on_all, unit = _on_all_channels(latent), yarn_magnitude(yarn.factor) - 1 or math.inf
    shared = {"shared_expert_intermediate_size": experts.shared.width if experts.shared else 0}
    return {
        "q_lora_rank": latent.q_rank,
        "kv_lora_rank": latent.kv_rank,
        "qk_nope_head_dim": latent.plain_dim,
        "qk_rope_head_dim": latent.rope.dims,
        "v_head_dim": latent.value_dim,
        "moe_inter_size": experts.expert.width,
        "moe": moe(config)["moe"] | shared,
        "rotary_scaling": {
            "type": "yarn",
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_context,
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "mscale": round((yarn.magnitude * on_all - 1) / unit, 9),
            "mscale_all_dim": round((on_all - 1) / unit, 9),
        },
    }


def _yarn(config: Config) -> YarnScaling:
    """The class demands yarn. With a factor of 1 it changes nothing."""
    return config.find(YarnScaling) or YarnScaling(1.0, config.context, 1.0, 32.0, 1.0)


def _on_all_channels(latent: LatentAttention) -> float:
    """The factor on both q and k that the attention scale amounts to."""
    return math.sqrt(latent.score_scale * math.sqrt(latent.head_dim))

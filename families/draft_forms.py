"""What each family calls its multi-token prediction layers, and what its config says of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from . import nemotron_h, step3p5
from .naming.draft import DraftNaming


@dataclass(frozen=True)
class Drafts(DraftNaming):
    """A family's draft layers: their names, and what its config says of them."""

    count_key: str = "num_nextn_predict_layers"
    is_local: bool = False
    """Whether they have the sliding window, unless the config says."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors that repeat the model's own, by the canonical name of each."""
    shared_keys: Sequence[str] = ()
    """The keys, mostly lists, that describe the model's layers and the draft layers together."""


_OWN_MODULE = Drafts(
    "mtp.", layer="layers.0.", projections=["fc"], norms=("pre_fc_norm_embedding", "pre_fc_norm_hidden")
)
_AFTER_THE_LAST = Drafts(
    "model.layers.{number}.",
    {"final_norm": "shared_head.norm"},
    copies={"embed.weight": "embed_tokens.weight", "head.weight": "shared_head.head.weight"},
)
_QWEN = replace(_OWN_MODULE, count_key="mtp_num_hidden_layers")
_QWEN4 = replace(_QWEN, projections=["fc_embedding", "fc_hidden"])
DRAFTS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN),
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), _QWEN4),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "cohere2_moe"), _AFTER_THE_LAST),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), _AFTER_THE_LAST),
    "mellum": replace(_OWN_MODULE, is_local=True),
    "exaone_moe": replace(_OWN_MODULE, is_dense=True),
    "deepseek_v4": Drafts("mtp.0.", projections=["e_proj", "h_proj"], shared_keys=["compress_ratios", "rope_theta"]),
    "mimo_v2_flash": Drafts(
        "model.mtp.layers.{index}.",
        {"mlp_norm": "pre_mlp_layernorm", "final_norm": "final_layernorm"},
        is_dense=True,
        most=3,
        is_local=True,
    ),
    "step3p5": Drafts(
        "model.layers.{number}.",
        {"final_norm": "transformer.shared_head.norm", "head": "transformer.shared_head.output"},
        is_dense=True,
        most=step3p5.DRAFTING_LAYERS,
        is_local=True,
        shared_keys=["layer_types", "rope_theta", "partial_rotary_factors", "swiglu_limits", "swiglu_limits_shared"],
    ),
    "nemotron_h": Drafts(  # Its attention is layer 0, and its experts are layer 1.
        "mtp.layers.",
        {module: f"0.{name}" for module, name in nemotron_h.NAMES.modules.items() if module.startswith("attn")}
        | {module: f"1.{name}" for module, name in nemotron_h.NAMES.modules.items() if module.startswith("mlp")}
        | {"final_norm": "1.final_layernorm"},
        projections=["0.eh_proj"],
        norms=("0.enorm", "0.hnorm"),
    ),
}
"""By model type. The draft layers of other families are kept only under their stored names."""

"""LitGPT's names, and its model_config.yaml."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

from ...canonical.parts.rope import LinearScaling, Llama3Scaling, Rope, RopeScaling
from ...common.errors import UnsupportedError
from ...common.fields import Fields, boolean, count, integer, list_of, number, text
from ...families.naming import QKV, Naming
from ...families.naming.steps import InterleaveHeads
from ...families.rules import Draft
from ...families.rules.stated import with_defaults
from ...storage.location import Location
from .dialect import Dialect
from .saved import Settings, find_yaml, layer_count, refuse_unless

_MLP = {"gate": "fc_1", "up": "fc_2", "down": "proj"}
NAMES = Naming(
    {
        "embed": "wte",
        "attn_norm": "norm_1",
        **dict.fromkeys(QKV, "attn.qkv"),
        "attn.q_norm": "attn.norm_q",
        "attn.k_norm": "attn.norm_k",
        "attn.o": "attn.proj",
        "mlp_norm": "norm_2",
        **{f"mlp.{ours}": f"mlp.{theirs}" for ours, theirs in _MLP.items()},
        "mlp.router": "mlp.gate",
        **{f"mlp.experts.{ours}": f"mlp.experts.{{expert}}.{theirs}" for ours, theirs in _MLP.items()},
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    base="transformer.",
    layer="h.{}.",
)
OLDER_NAMES = NAMES.having(dict.fromkeys(QKV, "attn.attn"), InterleaveHeads())

DIALECT = Dialect(
    "LitGPT", r"^transformer\.h\.\d+\.norm_1\.weight$", [NAMES, OLDER_NAMES], pads_vocabulary=True, never_ties=True
)

_NEUTRAL = {
    **dict.fromkeys(("post_attention_norm", "post_mlp_norm", "parallel_residual", "shared_attention_norm"), False),
    **dict.fromkeys(("bias", "lm_head_bias", "scale_embeddings", "rope_interleave"), False),
    **dict.fromkeys(("attention_logit_softcapping", "final_logit_softcapping", "attention_scores_scalar"), None),
    **dict.fromkeys(("n_shared_expert", "n_expert_groups", "first_k_dense_replace"), None),
    **dict.fromkeys(("latent_attention", "rope_local_base_freq"), None),
    **dict.fromkeys(("norm_1", "norm_2"), True),
    "norm_class_name": "RMSNorm",
    "norm_qk_type": "default",
    "routed_scaling_factor": 1,
}
_GPT_NEOX_DEFAULTS = {"parallel_residual": True, "bias": True, "norm_class_name": "LayerNorm"}
"""What LitGPT takes for these keys if a file leaves them out."""


def weight_file(place: Location) -> Location:
    file = place if place.is_file() else place / "lit_model.pth"
    if file.name != "lit_model.pth" or not file.is_file():
        raise UnsupportedError(
            f"{place} holds an adapter in LitGPT's own form, which weightcast does not read. "
            f"For a LoRA, run litgpt merge_lora {shlex.quote(str(place.folder))} and export its lit_model.pth."
        )
    return file


def find_settings(folders: Iterable[Location]) -> Settings | None:
    if (fields := find_yaml(folders, "model_config.yaml")) is None or "n_embd" not in fields:
        return None
    fields = with_defaults(fields, _GPT_NEOX_DEFAULTS)
    is_sparse = fields.get("mlp_class_name", text) == "LLaMAMoE"
    refuse_unless(fields, _NEUTRAL | ({} if is_sparse else {"mlp_class_name": "LLaMAMLP"}), "LitGPT")
    rows = fields.get("padded_vocab_size", count)
    draft = Draft(
        {
            "layers": layer_count(fields, "n_layer"),
            "hidden_size": fields.get("n_embd", count),
            "context": fields.get("block_size", count),
            "embedding.vocab_size": rows,
            "norm.eps": fields.get("norm_eps", number),
            "mlp.width": fields.get("intermediate_size", count),
            "attention.heads": fields.get("n_head", count),
            "attention.kv_heads": fields.get("n_query_groups", count, None),
            "attention.head_dim": fields.get("head_size", count, None),
            "attention.qkv_bias": fields.get("attn_bias", boolean, False),
            "attention.qk_norm": fields.get("norm_qk", boolean, False),
        }
    )
    dims = int(fields.get("rotary_percentage", number) * draft.head_dim)
    draft["attention.rope"] = Rope(fields.get("rope_base", number), dims, _scaling(fields))
    if window := fields.get("sliding_window_size", count, None):
        draft["attention.window"] = lambda layer: window if _has_window(fields, layer) else None
    if is_sparse:
        draft["experts.count"] = fields.get("n_expert", count)
        draft["experts.active"] = fields.get("n_expert_per_token", count)
        draft["experts.expert.width"] = fields.get("moe_intermediate_size", count, None)
    return Settings(fields.origin, draft.config(), tokens=fields.get("vocab_size", count, rows))


def _has_window(fields: Fields, layer: int) -> bool:
    """Earlier releases place the windows by a word, or by the period that it stands for."""
    if fields.raw("sliding_window_layer_placing") in ("interleaved", 2):
        return layer % 2 == 0
    listed = fields.get("sliding_window_indices", list_of(integer), ())
    return layer >= len(listed) or bool(listed[layer])


def _scaling(fields: Fields) -> RopeScaling | None:
    adjustments = fields.section("rope_adjustments")
    refuse_unless(adjustments, {"beta_fast": None, "beta_slow": None}, "LitGPT")
    if "low_freq_factor" in adjustments:
        refuse_unless(fields, {"rope_condense_ratio": 1}, "LitGPT")
        low, high = (adjustments.get(f"{end}_freq_factor", number) for end in ("low", "high"))
        return Llama3Scaling(
            adjustments.get("factor", number), adjustments.get("original_max_seq_len", count), low, high
        )
    factor = adjustments.get("factor", number, 1.0) * fields.get("rope_condense_ratio", number, 1.0)
    return None if factor == 1 else LinearScaling(factor)

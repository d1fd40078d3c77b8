"""The rules of MiMo V2 and Step 3.5, whose files list for each layer its heads, and whether it has the window."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.parts.rope import Rope
from ...common.fields import count, number
from ...families.rules import Draft
from .file import ModelFile
from .rope import read_rope


def mimo_attention(file: ModelFile, draft: Draft) -> None:
    _attention(file, draft, read_rope(file, draft.head_dim))
    value_dim = file.keys.get("attention.value_length", count, draft.head_dim)
    draft["attention.value_dim"] = None if value_dim == draft.head_dim else value_dim
    draft["attention.value_scale"] = file.switch("attention.value_scale")
    draft["attention.sinks"] = lambda layer: f"blk.{layer}.attn_sinks.weight" in file.tensors


def step_attention(file: ModelFile, draft: Draft) -> None:
    _attention(file, draft, read_rope(file, draft.head_dim, share=0.5))
    draft["attention.head_gate"] = file.has("attn_gate.weight")
    draft["attention.qk_norm"] = file.has("attn_q_norm.weight")


def _attention(file: ModelFile, draft: Draft, full: Rope) -> None:
    keys = file.keys
    window, is_local = keys.get("attention.sliding_window", count), file.by_layer("attention.sliding_window_pattern")
    dims = keys.get("rope.dimension_count_swa", count, None) or keys.get("rope.dimension_count", count, draft.head_dim)
    local = replace(full, theta=keys.get("rope.freq_base_swa", number, 1e4), dims=dims, scaling=None)
    draft["attention.heads"] = file.by_layer("attention.head_count")
    draft["attention.window"] = lambda layer: window if is_local(layer) else None
    draft["attention.rope"] = lambda layer: local if is_local(layer) else full


def experts_by_tensors(file: ModelFile, draft: Draft) -> None:
    """A layer without a router is dense."""
    total = draft.get("experts.count")
    draft["experts.count"] = lambda layer: total if _has_router(file, layer) else None
    file.keys.raw("moe_every_n_layers")


def step_limits(file: ModelFile, draft: Draft) -> None:
    routed, shared = file.clamps("swiglu_clamp_exp"), file.clamps("swiglu_clamp_shexp")

    def dense(layer: int) -> float | None:
        return None if _has_router(file, layer) else shared(layer)

    for part, limit in (("mlp", dense), ("experts.expert", routed), ("experts.shared", shared)):
        draft[f"{part}.limit"] = limit
        draft[f"{part}.limits_activation"] = lambda layer, limit=limit: limit(layer) is not None


def _has_router(file: ModelFile, layer: int) -> bool:
    return f"blk.{layer}.ffn_gate_inp.weight" in file.tensors

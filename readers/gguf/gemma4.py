"""Gemma 4, whose local and full layers have keys of their own."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.layer_inputs import LayerInputGate
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.rope import Rope
from ...common.errors import UnsupportedError, damaged
from ...common.fields import count, integer, number
from ...families.naming import Naming
from ...families.rules import Draft
from .file import ModelFile
from .rope import read_rope
from .routing import narrow_experts

_AS_GOOD_AS_STILL = 1e20


def attention(file: ModelFile, draft: Draft) -> None:
    keys, is_local = file.keys, file.by_layer("attention.sliding_window_pattern")
    full_size, local_size = draft.head_dim, keys.get("attention.key_length_swa", count)
    window = keys.get("attention.sliding_window", count)
    full_rope = _proportional_rope(file, full_size)
    local_rope = Rope(
        keys.get("rope.freq_base_swa", number, 1e4), keys.get("rope.dimension_count_swa", count, full_rope.dims)
    )
    own = file.layers - keys.get("attention.shared_kv_layers", integer, 0)
    # A full layer shares the keys of the last layer that has its own, and a local layer those of the one before.
    sources = [None if layer < own else own - 1 - bool(is_local(layer)) for layer in range(file.layers)]
    keeps_v = [
        f"blk.{layer if source is None else source}.attn_v.weight" in file.tensors
        for layer, source in enumerate(sources)
    ]
    draft["attention.head_dim"] = lambda layer: local_size if is_local(layer) else full_size
    draft["attention.rope"] = lambda layer: local_rope if is_local(layer) else full_rope
    draft["attention.window"] = lambda layer: window if is_local(layer) else None
    draft["attention.kv_layer"] = sources.__getitem__
    draft["attention.v_from_k"] = lambda layer: not keeps_v[layer]


def _proportional_rope(file: ModelFile, head_dim: int) -> Rope:
    divisors = file.take_table("rope_freqs.weight")
    rope = read_rope(file, head_dim)
    if divisors is None or 2 * len(divisors) != rope.dims:
        raise damaged(file.origin, f"it has no rope_freqs.weight of {rope.dims // 2} entries")
    turning = int(np.count_nonzero(divisors < _AS_GOOD_AS_STILL))
    if (divisors[:turning] != 1).any():
        raise UnsupportedError(f"{file.origin} has a table of rope frequencies that no Gemma 4 has.")
    return replace(rope, still_pairs=len(divisors) - turning)


def layers(file: ModelFile, draft: Draft) -> None:
    """With experts, the MLP is their shared one."""
    draft["wiring.layer_gain"] = file.has("layer_output_scale.weight")
    draft["ops"] = (Attention, Mlp)
    if file.has("ffn_gate_inp.weight"):
        narrow_experts(file, draft)
        draft["ops"] = (Attention, Experts)
        for path in ("shared", "branch_norm", "router.norm", "router.expert_scales"):
            draft[f"experts.{path}"] = True
    if width := file.keys.get("embedding_length_per_layer_input", integer):
        draft["embedding.layer_inputs.width"] = draft["input.width"] = width
        draft["input.activation"] = "gelu-tanh"
        draft["ops"] += (LayerInputGate,)


def without_unread_keys(naming: Naming, config: Config) -> Naming:
    """Layers that share keys and values may have tensors for them all the same, which llama.cpp never uses."""
    sharing = "|".join(str(index) for index, layer in enumerate(config.layers) if layer.attention.kv_layer is not None)
    return replace(naming, buffers=rf"blk\.({sharing})\.attn_(k|v|k_norm)\.weight")

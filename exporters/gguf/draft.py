"""Draft layers as further blocks, which llama.cpp uses with `--spec-type draft-mtp` and otherwise skips."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...canonical.draft import has_window
from ...canonical.model import DraftLayer
from ...canonical.parts.compressed_attention import CompressedAttention
from ...canonical.parts.indexers import PooledIndexer
from ...canonical.parts.layer import Layer
from ...families.naming import Naming
from ...quantization.policy import Linear
from ...runtime_formats.gguf.writer import Value
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor
from ..schemes import RoundingOptions
from .architecture import Architecture
from .fit import Fit
from .matrices import stored_matrices
from .names import FUSED_QKV, MLP_NORM_AS_POST_ATTENTION
from .tensors import Matrix, named_tensors

IN_THE_MODELS_FILE = ("qwen35", "qwen35moe", "qwen4exp", "glm4moe", "mellum", "cohere2moe", "exaone-moe")
IN_A_FILE_OF_THEIR_OWN = (
    *("qwen3next", "deepseek2", "deepseek32", "deepseek4", "glm-dsa"),
    *("mimo2", "step35", "nemotron_h_moe"),
)
"""So that a build of llama.cpp which does not know their blocks still loads the model."""
NEVER_RUN = ("exaone-moe",)
"""llama.cpp has a place for the block, and no graph."""

_WINDOWS = "attention.sliding_window_pattern"
_BY_LAYER: dict[str, Callable[[Layer], float]] = {
    "feed_forward_length": lambda layer: layer.mlp.width,
    "attention.head_count": lambda layer: layer.attention.heads,
    "attention.head_count_kv": lambda layer: layer.attention.kv_heads,
    _WINDOWS: lambda layer: has_window(layer.ops[0]),
    "attention.compress_ratios": lambda layer: sum(each.block for each in layer.find_all(PooledIndexer)),
    "swiglu_clamp_exp": lambda layer: layer.mlp.limit or 0,
    "swiglu_clamp_shexp": lambda layer: layer.mlp.limit or 0,
}


def draft_keys(drafts: Sequence[DraftLayer], found: Fit) -> dict[str, Value]:
    """What changes in the architecture's keys. Each list gets an entry for each new block."""
    layers, keys = found.model.config.layers, dict(found.statement.keys)
    changed: dict[str, Value] = {"block_count": len(layers) + len(drafts), "nextn_predict_layers": len(drafts)}
    if found.architecture.name == "mellum":  # Its period says nothing of the new block.
        keys[_WINDOWS] = np.array([has_window(layer.attention) for layer in layers])
    for key, entry in _BY_LAYER.items():
        if isinstance(listed := keys.get(key), np.ndarray):
            changed[key] = np.array([*listed, *(entry(draft.layer) for draft in drafts)], listed.dtype)
    if compressed := drafts[0].layer.find(CompressedAttention):  # It may be the only layer with a plain rope.
        changed["rope.freq_base"] = float(compressed.rope.theta)
    return {f"{found.architecture.name}.{key}": value for key, value in changed.items()}


def draft_tensors(drafts: Sequence[DraftLayer], found: Fit, options: RoundingOptions) -> dict[str, Tensor]:
    """Nothing calibrates a draft layer, so under every mix its matrices are Q8_0.

    A file of their own also has the model's embedding, final norm and lm_head.
    """
    tensors: dict[str, Tensor] = {}
    weights: dict[str, Tensor] = {}
    for block, draft in enumerate(drafts, start=len(found.model.config.layers)):
        own, matrices = named_tensors(draft.decoder, _names(draft, found.architecture, block))
        tensors |= own
        tensors[f"blk.{block}.nextn.enorm.weight"] = draft.embedding_norm.astype(F32)
        tensors[f"blk.{block}.nextn.hnorm.weight"] = draft.hidden_norm.astype(F32)
        weights |= {each.linear.name: each.linear.weight for each in matrices}
        weights[f"blk.{block}.nextn.eh_proj.weight"] = draft.projection
    if found.architecture.name in IN_THE_MODELS_FILE:
        tensors = {name: each for name, each in tensors.items() if name.startswith("blk.")}
        weights = {name: each for name, each in weights.items() if name.startswith("blk.")}
    else:
        tensors["output_norm.weight"] = found.model["final_norm.weight"].astype(F32)
    uncalibrated = [Matrix(Linear(name, weight, (), unit=name), ()) for name, weight in weights.items()]
    quant = options.quant if options.quant in (None, "keep", "none") else "q8_0"
    return tensors | stored_matrices(uncalibrated, found, RoundingOptions(dtype=options.dtype, quant=quant)).tensors


def _names(draft: DraftLayer, architecture: Architecture, block: int) -> Naming:
    modules = {"final_norm": f"blk.{block}.nextn.shared_head_norm"}
    if draft.has_own_head:
        modules["head"] = f"blk.{block}.nextn.shared_head_head"
    if architecture.name == "mimo2":  # Its graph for drafts takes q, k and v only as one matrix.
        modules |= {"final_norm": f"blk.{block}.layer_output_norm", **FUSED_QKV}
    if architecture.name == "qwen4exp":
        modules |= {f"final_streams.{end}": f"blk.{block}.nextn.hc_head_{end}" for end in ("norm", "down", "up")}
    if architecture.name == "nemotron_h_moe":  # Its other blocks have one sublayer each.
        modules |= MLP_NORM_AS_POST_ATTENTION
    return replace(architecture.names.having(modules), first_layer=block)

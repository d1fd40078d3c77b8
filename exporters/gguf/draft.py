"""The draft layer as one more block, which llama.cpp uses with `--spec-type draft-mtp` and otherwise skips."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...canonical.model import DraftLayer
from ...quantization.policy import Linear
from ...runtime_formats.gguf.writer import Value
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor
from ..schemes import RoundingOptions
from .fit import Fit
from .matrices import stored_matrices
from .tensors import Matrix, named_tensors

IN_THE_MODELS_FILE = ("qwen35", "qwen35moe", "glm4moe")
IN_A_FILE_OF_ITS_OWN = ("qwen3next", "deepseek2", "deepseek32", "glm-dsa")
"""Build 9222 of llama.cpp would not load the first two with one more block, and drafts for none."""
_BY_LAYER = ("feed_forward_length", "attention.head_count_kv")


def draft_keys(keys: Mapping[str, Value], layers: int) -> dict[str, Value]:
    """What changes in the architecture's `keys`. A list has an entry for the new block, which is its largest."""
    lists = {key: each for key in _BY_LAYER if isinstance(each := keys.get(key), np.ndarray)}
    longer: dict[str, Value] = {key: np.append(each, each.max()) for key, each in lists.items()}
    return {"block_count": layers + 1, "nextn_predict_layers": 1, **longer}


def draft_tensors(draft: DraftLayer, found: Fit, options: RoundingOptions) -> dict[str, Tensor]:
    """Nothing calibrates a draft layer, so under every mix its matrices are Q8_0.

    A file of its own also has the model's embedding and lm_head.
    """
    block = len(found.model.config.layers)
    prefix, projection = f"blk.{block}.", f"blk.{block}.nextn.eh_proj.weight"
    wanted = "" if found.architecture.name in IN_A_FILE_OF_ITS_OWN else prefix
    tensors, matrices = named_tensors(draft.decoder, replace(found.architecture.names, first_layer=block))
    weights = {each.linear.name: each.linear.weight for each in matrices if each.linear.name.startswith(wanted)}
    weights[projection] = draft.projection
    uncalibrated = [Matrix(Linear(name, weight, (), unit=name), ()) for name, weight in weights.items()]
    quant = options.quant if options.quant in (None, "keep", "none") else "q8_0"
    plain = RoundingOptions(dtype=options.dtype, quant=quant)
    return {
        **{name: tensor for name, tensor in tensors.items() if name.startswith(wanted)},
        **stored_matrices(uncalibrated, found, plain).tensors,
        f"{prefix}nextn.enorm.weight": draft.embedding_norm.astype(F32),
        f"{prefix}nextn.hnorm.weight": draft.hidden_norm.astype(F32),
        f"{prefix}nextn.shared_head_norm.weight": tensors["output_norm.weight"],
    }

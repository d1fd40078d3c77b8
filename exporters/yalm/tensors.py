"""The model's tensors under yalm's names and conventions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...canonical.config import TensorName
from ...canonical.model import Model
from ...tensors import dtypes
from ...tensors.compose import stack, to_adjacent_pairs
from ...tensors.quantize import quantize
from ...tensors.tensor import Tensor

_GROUP = 64
_NAMES = {
    **{name: name for name in ("embed", "positions", "project_in", "project_out", "attn.q_norm", "attn.k_norm")},
    "final_norm": "norm",
    "head": "output",
    "attn_norm": "attn.norm",
    "attn.q": "attn.wq",
    "attn.k": "attn.wk",
    "attn.v": "attn.wv",
    "attn.o": "attn.wo",
    "attn_out_norm": "attn.out_norm",
    "mlp_norm": "mlp.norm",
    "mlp.router": "moegate",
    "mlp.gate": "mlp.w1",
    "mlp.down": "mlp.w2",
    "mlp.up": "mlp.w3",
    "mlp_out_norm": "mlp.out_norm",
}
_ROTATED = ("attn.q", "attn.k", "attn.q_norm", "attn.k_norm")
_NEVER_QUANTIZED = ("positions", "mlp.router")
"""Both are small, and an error in the router picks other experts."""


def model_tensors(model: Model, weights: str) -> dict[str, Tensor]:
    """`weights` is the name of the matrices' dtype, or int8."""
    tensors: dict[str, Tensor] = {}
    experts: dict[str, list[Tensor]] = defaultdict(list)
    for name in model.config.shapes():
        layer, expert, module, kind = TensorName.parse(name)
        prefix, role, tensor = "" if layer is None else f"layers.{layer}.", module.replace(".experts", ""), model[name]
        if layer is not None and role in _ROTATED and (attention := model.config.layers[layer].attention).rope:
            tensor = to_adjacent_pairs(tensor, attention.head_dim, attention.rope.dims)
        for suffix, stored in _stored(tensor, role, kind, weights):
            key = f"model.{prefix}{_NAMES[role]}.{suffix}"
            tensors[key] = stored
            if expert is not None:
                experts[key].append(stored)
    return tensors | {key: stack(parts) for key, parts in experts.items()}


def _stored(tensor: Tensor, role: str, kind: str, weights: str) -> Iterator[tuple[str, Tensor]]:
    if len(tensor.shape) == 1 or (weights == "int8" and role in _NEVER_QUANTIZED):
        yield kind, tensor.astype(dtypes.F32)
    elif weights == "int8":
        yield from zip((kind, "scale"), quantize(tensor, "int8", _GROUP), strict=True)
    else:
        yield kind, tensor.astype(dtypes.BY_NAME[weights])

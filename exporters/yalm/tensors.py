"""The model's tensors under yalm's names and conventions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...canonical.model import Model
from ...canonical.parts.tensor_spec import TensorSpec
from ...tensors import dtypes
from ...tensors.compose import stack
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
    **dict.fromkeys(("mlp.gate", "mlp.experts.gate"), "mlp.w1"),
    **dict.fromkeys(("mlp.down", "mlp.experts.down"), "mlp.w2"),
    **dict.fromkeys(("mlp.up", "mlp.experts.up"), "mlp.w3"),
    "mlp_out_norm": "mlp.out_norm",
}
_NEVER_QUANTIZED = ("positions", "router")
"""Both are small, and an error in the router picks other experts."""


def model_tensors(model: Model, weights: str) -> dict[str, Tensor]:
    """`weights` is the name of the matrices' dtype, or int8."""
    tensors: dict[str, Tensor] = {}
    experts: dict[str, list[Tensor]] = defaultdict(list)
    for spec in model.config.tensors():
        prefix = "model." if spec.layer is None else f"model.layers.{spec.layer}."
        tensor = spec.rotary.to_interleaved(model[spec.name]) if spec.rotary else model[spec.name]
        for suffix, stored in _stored(tensor, spec, weights):
            key = f"{prefix}{_NAMES[spec.module]}.{suffix}"
            tensors[key] = stored
            if spec.expert is not None:
                experts[key].append(stored)
    return tensors | {key: stack(parts) for key, parts in experts.items()}


def _stored(tensor: Tensor, spec: TensorSpec, weights: str) -> Iterator[tuple[str, Tensor]]:
    if len(tensor.shape) == 1 or (weights == "int8" and spec.role in _NEVER_QUANTIZED):
        yield spec.kind, tensor.astype(dtypes.F32)
    elif weights == "int8":
        yield from zip((spec.kind, "scale"), quantize(tensor, "int8", _GROUP), strict=True)
    else:
        yield spec.kind, tensor.astype(dtypes.BY_NAME[weights])

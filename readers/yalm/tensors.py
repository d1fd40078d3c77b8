"""A file's tensors under their canonical names."""

from __future__ import annotations

from ...canonical.config import Config
from ...canonical.parts.experts import Experts
from ...canonical.parts.tensor_spec import Shape, TensorSpec
from ...common.arithmetic import ceil_div
from ...quantization.grid import INT8, Grid
from ...quantization.packing.yalm_tiles import from_tiles, tiled_shape
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import SCHEMES
from ...tensors.dtypes import BY_NAME, F32, I8, U8
from ...tensors.tensor import Tensor
from ..common.inventory import Inventory

_INT8_GROUP = 64
_MATRICES = ("gate", "down", "up")
_BEFORE_VERSION_2 = {
    "final_norm": "norm",
    "head": "output",
    **{f"{part}_{norm}": f"{part}.{norm}" for part in ("attn", "mlp") for norm in ("norm", "out_norm")},
    **{f"attn.{part}": f"attn.w{part}" for part in "qkvo"},
    **{f"{stem}.{name}": f"mlp.w{n}" for stem in ("mlp", "mlp.experts") for n, name in enumerate(_MATRICES, 1)},
    "mlp.router": "moegate",
}
"""The modules whose names were not the canonical ones."""
_INT8_AMONG_INT4 = frozenset({"embed", "head", "layer_inputs.table", "attn.kv_up", "delta.beta", "delta.step"})


def read_tensors(inventory: Inventory, config: Config, weights: str, version: int) -> dict[str, Tensor]:
    """`weights` is the file's dtype without +ext. The upstream profile is version 0."""
    tensors: dict[str, Tensor] = {}
    stacks: dict[tuple[str, str], list[Tensor]] = {}
    for spec in config.tensors():
        prefix = "model." if spec.layer is None else f"model.layers.{spec.layer}."
        stem = prefix + (spec.module if version >= 2 else _BEFORE_VERSION_2.get(spec.module, spec.module))
        if not spec.expert:
            axis = () if spec.expert is None else (config.layers[spec.layer or 0].first(Experts).count,)
            stacks[stem, spec.kind] = _claim(inventory, stem, spec, axis, _stored_as(spec, config, weights, version))
        tensor = stacks[stem, spec.kind][spec.expert or 0]
        tensors[spec.name] = spec.rotary.from_interleaved(tensor) if spec.rotary and version < 2 else tensor
    return tensors


def _stored_as(spec: TensorSpec, config: Config, weights: str, version: int) -> str:
    is_exact = spec.role in ("router", "positions", "other") and (version >= 2 or weights == "int8")
    if len(spec.shape) == 1 or is_exact:
        return "fp32"
    if weights == "int4" and spec.module == "attn.v":
        attention = config.layers[spec.layer or 0].attention
        return "int8" if attention.kv_heads < attention.heads else "int4"
    return "int8" if weights == "int4" and spec.module in _INT8_AMONG_INT4 else weights


def _claim(inventory: Inventory, stem: str, spec: TensorSpec, axis: Shape, stored_as: str) -> list[Tensor]:
    """One tensor, or each of those that are stacked along `axis`."""

    def unstacked(tensor: Tensor) -> list[Tensor]:
        return [tensor[index] for index in range(axis[0])] if axis else [tensor]

    name, shape = f"{stem}.{spec.kind}", (*axis, *spec.shape)
    if stored_as == "int4":
        tiles = inventory.claim(name, (*axis, *tiled_shape(*spec.shape)), [U8])
        return [from_tiles(each, *spec.shape) for each in unstacked(tiles)]
    if stored_as == "int8":
        values = inventory.claim(name, shape, [I8])
        scales = inventory.claim(f"{stem}.scale", (*shape[:-1], ceil_div(shape[-1], _INT8_GROUP)), [F32])
        return unstacked(QuantizedTensor(Grid(INT8, columns=_INT8_GROUP), values, scales, scheme=SCHEMES["int8"]))
    return unstacked(inventory.claim(name, shape, [BY_NAME[stored_as]]))

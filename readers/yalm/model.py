"""A file's tensors under their canonical names."""

from __future__ import annotations

from ...canonical.config import Config, Shape, TensorName
from ...canonical.model import Model
from ...common.errors import InputError, suggestion
from ...common.fields import Fields, text
from ...runtime_formats.safetensors import read_safetensors
from ...storage.location import Location
from ...tensors.compose import from_adjacent_pairs
from ...tensors.dtypes import BF16, E5M2, F16, F32, I8, DType
from ...tensors.quantize import dequantize
from ...tensors.tensor import Tensor
from ..base import Overrides
from ..common.inventory import Inventory
from ..common.overrides import restore
from . import READER
from .config import read_extended_config, read_upstream_config
from .tokenizer import read_text_parts

_UPSTREAM = {"fp32": F32, "fp16": F16, "fp8": E5M2}
_DTYPES = _UPSTREAM | {f"{name}+ext": dtype for name, dtype in (_UPSTREAM | {"bf16": BF16, "int8": I8}).items()}
_INT8_GROUP = 64
_STORED = {
    "final_norm": "norm",
    "head": "output",
    **{f"{part}_{norm}": f"{part}.{norm}" for part in ("attn", "mlp") for norm in ("norm", "out_norm")},
    **{f"attn.{part}": f"attn.w{part}" for part in "qkvo"},
    "mlp.gate": "mlp.w1",
    "mlp.down": "mlp.w2",
    "mlp.up": "mlp.w3",
    "mlp.router": "moegate",
}
"""The modules whose names are not the canonical ones."""


def read_as_stored(file: Location) -> Model:
    contents = read_safetensors(file)
    metadata, inventory = Fields(contents.metadata, str(file)), Inventory(contents.tensors, str(file))
    dtype = metadata.get("dtype", text)
    if dtype not in _DTYPES:
        raise InputError(f"{file} has the unknown dtype {dtype}. {suggestion(dtype, _DTYPES)}")
    if dtype in _UPSTREAM:
        config = read_upstream_config(metadata, tied=not inventory.peek("model.output.weight"))
    else:
        config = read_extended_config(metadata)
    tensors = _read_tensors(inventory, config, _DTYPES[dtype])
    parts = read_text_parts(inventory, metadata, config.vocab_size)
    inventory.finish()
    return Model(config, tensors, READER.name, None, parts.tokenizer, parts.generation, parts.warnings, parts.checks)


def read(file: Location, overrides: Overrides) -> Model:
    return restore(read_as_stored(file), overrides)


def _read_tensors(inventory: Inventory, config: Config, dtype: DType) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    stacks: dict[str, Tensor] = {}
    for name, shape in config.shapes().items():
        index, expert, module, kind = TensorName.parse(name)
        layer, module = config.layers[index or 0], module.replace(".experts", "")
        stem = ("model." if index is None else f"model.layers.{index}.") + _STORED.get(module, module)
        is_plain = len(shape) == 1 or (dtype == I8 and module in ("mlp.router", "positions"))
        if expert is not None and layer.mlp.experts:
            if expert == 0:
                stacked = (layer.mlp.experts.count, *shape)
                stacks[stem + kind] = _claim(inventory, stem, kind, stacked, F32 if is_plain else dtype)
            tensor = stacks[stem + kind][expert]
        else:
            tensor = _claim(inventory, stem, kind, shape, F32 if is_plain else dtype)
        if module in ("attn.q", "attn.k", "attn.q_norm", "attn.k_norm") and layer.attention.rope:
            tensor = from_adjacent_pairs(tensor, layer.attention.head_dim, layer.attention.rope.dims)
        tensors[name] = tensor
    return tensors


def _claim(inventory: Inventory, stem: str, kind: str, shape: Shape, dtype: DType) -> Tensor:
    values = inventory.claim(f"{stem}.{kind}", shape, [dtype])
    if dtype != I8:
        return values
    scales = inventory.claim(f"{stem}.scale", (*shape[:-1], -(-shape[-1] // _INT8_GROUP)), [F32])
    return dequantize(values, scales, _INT8_GROUP)

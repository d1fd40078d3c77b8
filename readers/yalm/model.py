"""A file's tensors under their canonical names."""

from __future__ import annotations

from ...canonical.config import Config
from ...canonical.model import Model
from ...canonical.parts.experts import Experts
from ...canonical.parts.tensor_spec import Shape
from ...common.arithmetic import ceil_div
from ...common.errors import InputError, suggestion
from ...common.fields import Fields, text
from ...runtime_formats.safetensors import read_safetensors
from ...storage.location import Location
from ...tensors.dtypes import BF16, E5M2, F16, F32, I8, DType
from ...tensors.quantize import dequantize
from ...tensors.tensor import Tensor
from ..base import Overrides
from ..common.inventory import Inventory
from ..common.overrides import apply_overrides
from .config import read_extended_config, read_upstream_config
from .tokenizer import read_text_parts

_UPSTREAM = {"fp32": F32, "fp16": F16, "fp8": E5M2}
_DTYPES = _UPSTREAM | {f"{name}+ext": dtype for name, dtype in (_UPSTREAM | {"bf16": BF16, "int8": I8}).items()}
_INT8_GROUP = 64
_MATRICES = ("gate", "down", "up")
_STORED = {
    "final_norm": "norm",
    "head": "output",
    **{f"{part}_{norm}": f"{part}.{norm}" for part in ("attn", "mlp") for norm in ("norm", "out_norm")},
    **{f"attn.{part}": f"attn.w{part}" for part in "qkvo"},
    **{f"{stem}.{name}": f"mlp.w{n}" for stem in ("mlp", "mlp.experts") for n, name in enumerate(_MATRICES, 1)},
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
    found = read_text_parts(inventory, metadata, config.vocab_size)
    inventory.finish()
    return Model(config, tensors, "yalm", None, found.tokenizer, found.generation, found.warnings, found.checks)


def read(file: Location, overrides: Overrides) -> Model:
    return apply_overrides(read_as_stored(file), overrides)


def _read_tensors(inventory: Inventory, config: Config, dtype: DType) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    stacks: dict[str, Tensor] = {}
    for spec in config.tensors():
        prefix = "model." if spec.layer is None else f"model.layers.{spec.layer}."
        stem = prefix + _STORED.get(spec.module, spec.module)
        is_plain = len(spec.shape) == 1 or (dtype == I8 and spec.role in ("router", "positions"))
        stored_as = F32 if is_plain else dtype
        if spec.expert is None:
            tensor = _claim(inventory, stem, spec.kind, spec.shape, stored_as)
        else:
            if spec.expert == 0:
                count = config.layers[spec.layer or 0].first(Experts).count
                stacks[stem + spec.kind] = _claim(inventory, stem, spec.kind, (count, *spec.shape), stored_as)
            tensor = stacks[stem + spec.kind][spec.expert]
        tensors[spec.name] = spec.rotary.from_interleaved(tensor) if spec.rotary else tensor
    return tensors


def _claim(inventory: Inventory, stem: str, kind: str, shape: Shape, dtype: DType) -> Tensor:
    values = inventory.claim(f"{stem}.{kind}", shape, [dtype])
    if dtype != I8:
        return values
    scales = inventory.claim(f"{stem}.scale", (*shape[:-1], ceil_div(shape[-1], _INT8_GROUP)), [F32])
    return dequantize(values, scales, _INT8_GROUP)

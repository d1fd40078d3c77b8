"""A whole file as a model."""

from __future__ import annotations

from ...canonical.model import DecoderModel
from ...common.errors import InputError, suggestion
from ...common.fields import Fields, text
from ...runtime_formats.checks import AGAIN
from ...runtime_formats.safetensors import read_safetensors
from ...storage.location import Location
from ..base import Overrides
from ..common.inventory import Inventory
from ..common.overrides import apply_overrides
from .config import extended_version, read_extended_config, read_upstream_config
from .tensors import read_tensors
from .tokenizer import with_text

_UPSTREAM = ("fp32", "fp16", "fp8")
_DTYPES = (*_UPSTREAM, *(f"{name}+ext" for name in (*_UPSTREAM, "bf16", "int8", "int4")))


def read_as_stored(file: Location) -> DecoderModel:
    contents = read_safetensors(file)
    metadata, inventory = Fields(contents.metadata, str(file)), Inventory(contents.tensors, str(file))
    dtype = metadata.get("dtype", text)
    if dtype not in _DTYPES:
        raise InputError(f"{file} has the unknown dtype {dtype}. {suggestion(dtype, _DTYPES)}")
    version = 0 if dtype in _UPSTREAM else extended_version(metadata)
    if dtype == "int4+ext" and version < 2:
        raise InputError(f"{file} has int4 weights, which version {version} of the extended profile lacks. {AGAIN}")
    tied = not inventory.peek("model.output.weight")
    config = read_extended_config(metadata) if version else read_upstream_config(metadata, tied)
    tensors = read_tensors(inventory, config, dtype.removesuffix("+ext"), version)
    model = with_text(DecoderModel(tensors, "yalm", config=config), inventory, metadata)
    inventory.finish()
    return model


def read(file: Location, overrides: Overrides) -> DecoderModel:
    return apply_overrides(read_as_stored(file), overrides)

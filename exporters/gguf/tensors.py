"""The model's tensors under llama.cpp's names, in its shapes and types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.tensor_spec import TensorSpec
from ...families.naming import Naming, Slot
from ...quantization.packing.ggml import BY_GRID, Blocks
from ...quantization.policy import Linear, excluded_units
from ...quantization.schemes import SCHEMES, Scheme
from ...quantization.stage import quantize
from ...quantization.statistics import HEAD
from ...tensors.compose import from_array, split, stack
from ...tensors.dtypes import F32, DType
from ...tensors.tensor import Tensor
from ..schemes import RoundingOptions, input_names


class Stored(NamedTuple):
    tensors: dict[str, Tensor]
    unquantized: list[str]
    """The matrices whose rows are not whole blocks."""


def stored_tensors(model: DecoderModel, names: Naming, dtype: DType, options: RoundingOptions) -> Stored:
    """Vectors, routers and position tables are fp32, which is all that llama.cpp takes for most of them."""
    tensors, linears = dict[str, Tensor](), list[Linear]()
    slots, scheme = names.slots(model.config), options.rounds_to
    for slot_name, slot, whole in slots.write(model.tensors):
        spec = slot.specs[0]
        is_large = spec.is_layer_matrix or (spec.kind == "weight" and spec.role in ("embedding", "lm_head", "linear"))
        for name, tensor in _shaped(slot_name, whole, spec, model.config):
            tensors[name] = tensor.astype(dtype if is_large else F32)
            if is_large and scheme:
                linears.append(_linear(name, tensor, slots[slot_name], model.config))
    excluded = set(excluded_units(linears, options.quant_exclude))
    linears = [each for each in linears if each.unit not in excluded]

    def policy(linear: Linear) -> Scheme | None:
        wanted = SCHEMES["q8_0"] if HEAD in linear.inputs else scheme  # The head suffers most from 4 bits.
        return wanted if wanted and linear.weight.columns % BY_GRID[wanted.weights].values == 0 else None

    quantized = quantize(linears, policy, model.quantization.measurements, options.method)
    tensors |= {name: Blocks(weight) for name, weight in quantized.items()}
    return Stored(tensors, [each.name for each in linears if each.name not in quantized])


def _linear(name: str, weight: Tensor, slot: Slot, config: Config) -> Linear:
    """Calibration has no input for the keys' half of latent attention's expansion, which is stored transposed."""
    spec, columns = slot.specs[0], None
    if spec.module == "delta.out":
        places = from_array(np.arange(weight.columns, dtype=F32)[None])
        columns = slot.write({spec.name: places}).numpy()[0].astype(np.intp)
    inputs = () if ".attn_k_b." in name else input_names(slot.specs, config)
    return Linear(name, weight, inputs, unit=name, column_order=columns)


def _shaped(name: str, tensor: Tensor, spec: TensorSpec, config: Config) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp has Mamba's vectors as a row for each head or group, and latent attention's expansion in two."""
    layer = config.layers[spec.layer or 0]
    if spec.module == "attn.kv_up":
        latent = layer.first(LatentAttention)
        heads = split(tensor, latent.heads)
        yield name.replace("kv_b", "k_b"), stack([head[: latent.plain_dim].T for head in heads])
        yield name.replace("kv_b", "v_b"), stack([head[latent.plain_dim :] for head in heads])
    elif spec.module in ("mamba.decay", "mamba.skip"):
        yield name, tensor.reshape(tensor.size, 1)
    elif spec.module == "mamba.gated_norm":
        groups = layer.first(Mamba2).groups
        yield name, tensor.reshape(groups, tensor.size // groups)
    else:
        yield name, tensor

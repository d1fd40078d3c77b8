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
from ...quantization.policy import Linear
from ...tensors.compose import from_array, split, stack
from ...tensors.dtypes import F32, Array
from ...tensors.tensor import Tensor
from ..schemes import input_names
from .names import NGRAM_HASH, WHOLE_EXPANSION, XIELU_NUMBERS


class Matrix(NamedTuple):
    """A large one, which may be quantised."""

    linear: Linear
    holds: tuple[str, ...]
    """The names of the canonical matrices that it is made of. A tied embedding is the head too."""


def named_tensors(model: DecoderModel, names: Naming) -> tuple[dict[str, Tensor], list[Matrix]]:
    """All tensors in fp32, which is all that llama.cpp takes for most small ones; and those that may have any type."""
    tensors: dict[str, Tensor] = {}
    matrices = []
    slots = names.slots(model.config)
    for slot_name, slot, whole in slots.write(model.tensors):
        for name, tensor in _shaped(slot_name, whole, slot.specs[0], model.config, names):
            tensors[name] = tensor if slot.specs[0].role == "choices" else tensor.astype(F32)
            if _is_large(slot.specs[0]) and tensor.rows > 1:
                numbered = slots[slot_name]
                linear = _linear(name, tensor, numbered, model.config)
                holds = dict.fromkeys([*(spec.name for spec in numbered.specs), *linear.inputs])
                matrices.append(Matrix(linear, tuple(holds)))
    return tensors, matrices


def take_keys(tensors: dict[str, Tensor]) -> tuple[dict[str, Array], list[Tensor]]:
    """Remove the few tensors that a file holds as keys. Returns those keys, which list the layers' values, and them."""
    keys, taken = {}, []
    for modules, dtype in ((XIELU_NUMBERS, np.float32), (NGRAM_HASH, np.uint64)):
        for key in modules.values():
            if by_layer := [tensors.pop(name) for name in list(tensors) if name.endswith(f".{key}")]:
                keys[key] = np.concatenate([each.numpy() for each in by_layer]).astype(dtype)
                taken += by_layer
    return keys, taken


def _is_large(spec: TensorSpec) -> bool:
    return spec.is_layer_matrix or (spec.kind == "weight" and spec.role in ("embedding", "lm_head", "linear", "mixing"))


def _linear(name: str, weight: Tensor, slot: Slot, config: Config) -> Linear:
    """Calibration has no input for the keys' half of latent attention's expansion, which is stored transposed."""
    spec, columns = slot.specs[0], None
    if spec.module == "delta.out":
        places = from_array(np.arange(weight.columns, dtype=F32)[None])
        columns = slot.write({spec.name: places}).numpy()[0].astype(np.intp)
    inputs = () if ".attn_k_b." in name else input_names(slot.specs, config)
    return Linear(name, weight, inputs, unit=name, column_order=columns, is_looked_up=spec.role == "embedding")


def _shaped(name: str, tensor: Tensor, spec: TensorSpec, config: Config, names: Naming) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp has Mamba's vectors as a row for each head or group, and latent attention's expansion in two."""
    layer = config.layers[spec.layer or 0]
    if spec.module == "attn.kv_up" and WHOLE_EXPANSION not in names.modules:
        latent = layer.first(LatentAttention)
        heads = split(tensor, latent.heads)
        yield name.replace("kv_b", "k_b"), stack([head[: latent.plain_dim].T for head in heads])
        yield name.replace("kv_b", "v_b"), stack([head[latent.plain_dim :] for head in heads])
    elif spec.module == "ngrams.table":  # A file has only one, outside the layers.
        yield name.split(".", 2)[2], tensor
    elif spec.module in ("mamba.decay", "mamba.skip"):
        yield name, tensor.reshape(tensor.size, 1)
    elif spec.module == "mamba.gated_norm":
        groups = layer.first(Mamba2).groups
        yield name, tensor.reshape(groups, tensor.size // groups)
    else:
        yield name, tensor

"""The model's tensors under yalm's names and conventions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...canonical.config import Config
from ...canonical.model import Model
from ...canonical.parts.tensor_spec import TensorSpec, layer_prefix
from ...tensors import dtypes
from ...tensors.compose import stack
from ...tensors.int4_tiles import to_tiles
from ...tensors.quantize import quantize
from ...tensors.tensor import Tensor
from .profile import Profile

_GROUP = 64
_UPSTREAM_NAMES = {
    "embed": "embed",
    "final_norm": "norm",
    "head": "output",
    "attn_norm": "attn.norm",
    "attn.q": "attn.wq",
    "attn.k": "attn.wk",
    "attn.v": "attn.wv",
    "attn.o": "attn.wo",
    "mlp_norm": "mlp.norm",
    "mlp.router": "moegate",
    **dict.fromkeys(("mlp.gate", "mlp.experts.gate"), "mlp.w1"),
    **dict.fromkeys(("mlp.down", "mlp.experts.down"), "mlp.w2"),
    **dict.fromkeys(("mlp.up", "mlp.experts.up"), "mlp.w3"),
}
_NEVER_QUANTIZED = ("positions", "router", "other")
"""All are small, and an error in the router picks other experts."""
_NEVER_INT4 = ("embed", "layer_inputs.table", "attn.kv_up", "head", "delta.beta", "delta.step")
"""The engine reads the first three row by row, and the others are too delicate."""


def model_tensors(model: Model, profile: Profile) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for spec, tensor in _with_experts_stacked(model):
        prefix = "model." if spec.layer is None else f"model.layers.{spec.layer}."
        module = spec.module
        if profile.name == "upstream":
            module = _UPSTREAM_NAMES[module]
            tensor = spec.rotary.to_interleaved(tensor) if spec.rotary else tensor
        weights = _weights_of(spec, model.config, profile)
        tensors |= {f"{prefix}{module}.{suffix}": stored for suffix, stored in _stored(tensor, spec, weights).items()}
    return tensors


def _with_experts_stacked(model: Model) -> Iterator[tuple[TensorSpec, Tensor]]:
    """A stack comes with the spec of its first expert."""
    for layer, specs in model.config.tensor_groups:
        prefix, held = layer_prefix(layer), defaultdict(list)
        for spec in specs:
            held[spec.module, spec.kind].append(spec)
        for first, *others in held.values():
            found = [model.tensors[prefix + spec.name] for spec in (first, *others)]
            yield first.in_layer(layer), found[0] if first.expert is None else stack(found)


def _weights_of(spec: TensorSpec, config: Config, profile: Profile) -> str:
    """The name of its dtype, int8 or int4."""
    if len(spec.shape) == 1 or (profile.name == "extended" and spec.role in _NEVER_QUANTIZED):
        return "fp32"
    if profile.weights == "int4" and (spec.module in _NEVER_INT4 or _is_shared_value(spec, config)):
        return "int8"
    return profile.weights


def _is_shared_value(spec: TensorSpec, config: Config) -> bool:
    """Values that several heads share take few bytes, and in 4 bits would cause much of the loss."""
    return spec.module == "attn.v" and spec.heads < config.layers[spec.layer or 0].attention.heads


def _stored(tensor: Tensor, spec: TensorSpec, weights: str) -> dict[str, Tensor]:
    if weights in dtypes.BY_NAME:
        return {spec.kind: tensor.astype(dtypes.BY_NAME[weights])}
    if weights == "int8":
        values, scales = quantize(tensor.reshape(tensor.rows, tensor.columns), "int8", _GROUP)
        return {spec.kind: values.reshape(*tensor.shape), "scale": scales.reshape(*tensor.shape[:-1], scales.columns)}
    if spec.expert is None:
        return {spec.kind: to_tiles(tensor)}
    return {spec.kind: stack([to_tiles(tensor[expert]) for expert in range(tensor.shape[0])])}

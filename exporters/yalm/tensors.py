"""The model's tensors under yalm's names and conventions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.tensor_spec import TensorSpec
from ...quantization.packing.yalm_tiles import Tiles
from ...quantization.policy import Linear
from ...quantization.quantized_tensor import QuantizedTensor
from ...quantization.schemes import SCHEMES, YALM_INT4, Scheme
from ...quantization.stage import quantize
from ...tensors import dtypes
from ...tensors.compose import stack
from ...tensors.tensor import Tensor
from ..schemes import input_names
from .profile import Profile, YalmOptions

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


def model_tensors(model: DecoderModel, profile: Profile, options: YalmOptions) -> dict[str, Tensor]:
    named = {linear.name: (spec, linear) for spec, linear in _named(model, profile)}
    linears = [linear for spec, linear in named.values() if not _is_fp32(spec, profile)]

    def policy(linear: Linear) -> Scheme | None:
        return _scheme_of(named[linear.name][0], model.config, profile)

    quantized = quantize(linears, policy, model.quantization.measurements, options.method)
    tensors: dict[str, Tensor] = {}
    for name, (spec, linear) in named.items():
        if name in quantized:
            tensors |= _packed(name, quantized[name])
        else:
            tensors[name] = linear.weight.astype(
                dtypes.F32 if _is_fp32(spec, profile) else dtypes.BY_NAME[profile.weights]
            )
    return tensors


def _named(model: DecoderModel, profile: Profile) -> Iterator[tuple[TensorSpec, Linear]]:
    for specs, tensor in _with_experts_stacked(model):
        spec = specs[0]
        prefix = "model." if spec.layer is None else f"model.layers.{spec.layer}."
        module = spec.module
        if profile.name == "upstream":
            module = _UPSTREAM_NAMES[module]
            tensor = spec.rotary.to_interleaved(tensor) if spec.rotary else tensor
        name = f"{prefix}{module}.{spec.kind}"
        yield spec, Linear(name, tensor, input_names(specs, model.config) if profile.scheme else ())


def _with_experts_stacked(model: DecoderModel) -> Iterator[tuple[list[TensorSpec], Tensor]]:
    """Each tensor, with the specs of those that it holds."""
    for layer, specs in model.config.tensor_groups:
        held = defaultdict(list)
        for spec in specs:
            held[spec.module, spec.kind].append(spec.in_layer(layer))
        for together in held.values():
            found = [model.tensors[spec.name] for spec in together]
            yield together, found[0] if together[0].expert is None else stack(found)


def _is_fp32(spec: TensorSpec, profile: Profile) -> bool:
    return len(spec.shape) == 1 or (profile.name == "extended" and spec.role in _NEVER_QUANTIZED)


def _scheme_of(spec: TensorSpec, config: Config, profile: Profile) -> Scheme | None:
    if profile.scheme and (spec.module in _NEVER_INT4 or _is_shared_value(spec, config)):
        return SCHEMES["int8"]
    return profile.scheme


def _is_shared_value(spec: TensorSpec, config: Config) -> bool:
    """Values that several heads share take few bytes, and in 4 bits would cause much of the loss."""
    return spec.module == "attn.v" and spec.heads < config.layers[spec.layer or 0].attention.heads


def _packed(name: str, weight: QuantizedTensor) -> dict[str, Tensor]:
    if weight.grid == YALM_INT4:
        return {name: Tiles(weight)}
    return {name: weight.codes, f"{name.rpartition('.')[0]}.scale": weight.scales}

"""The ways in which Hugging Face checkpoints store quantised matrices, in both directions.

Which modules are quantised, and how, is decided by the tensors: heads and routers usually stay as they were, schemes
may be mixed, and a config may be left over from a model that has since been dequantised. But some declarations are
in force without any codes, as they round activations, or the weights at run time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from ...common.coded import Coded, code_of
from ...common.errors import InputError
from ...common.fields import Fields
from ...storage.location import Location
from ...tensors.dtypes import E4M3, E5M2
from ...tensors.tensor import Tensor
from .declaration import (
    Declaration,
    declares_kv_cache,
    effect_on_floats,
    read_declaration,
    refuse_by_tensor_names,
    refuse_rounding_at_run_time,
    stated_in,
)
from .module import Module

DECLARING_KEYS = ("quantization_config", "compression_config", "expert_dtype")
_DEQUANTISED = "dequantised"
_LEFT_OUT = "run-time-scales-left-out"
_OF_THE_CACHE = (*(f".{what}_scale" for what in ("q", "k", "v", "kv", "prob")), ".k_zero_point", ".v_zero_point")
_RUN_TIME_SCALES = (
    *(f".{what}_scale" for what in ("input", "output", "activation", "input_global")),
    *(".input_scale_ub", "_proj_input_scale", ".input_zero_point", *_OF_THE_CACHE),
)
_CODES = (".weight", ".qweight", ".weight_packed", "_proj", "_proj_blocks", ".W_q", ".trellis", ".q_weight", ".codes")


@dataclass(frozen=True)
class Decoded:
    plain: dict[str, Tensor]
    """The tensors that are not quantised."""
    modules: dict[str, Module]
    """By the name that the weight has in an unquantised checkpoint."""
    run_time_scales: dict[str, Tensor]
    """Of activations and of the kv cache."""
    declared: Declaration

    @cached_property
    def floats(self) -> Mapping[str, Tensor]:
        """The tensors of the same checkpoint unquantised."""
        weights = {name: module.weight for name, module in self.modules.items()}
        return self.plain | weights if weights else self.plain

    def floats_for(self, slots: Mapping[str, Any]) -> tuple[Mapping[str, Tensor], list[Tensor]]:
        """The `floats` as a family with these slots stores them, and the biases that it has no place for."""
        if not self.modules:
            return self.floats, []
        tensors = dict(self.floats)
        linears = [name for name, module in self.modules.items() if module.is_out_by_in and name in slots]
        tensors |= {name: tensors[name].T for name in linears if slots[name].is_transposed}
        biases = (name.removesuffix("weight") + "bias" for name in linears)
        spare = [tensors.pop(name) for name in biases if name in tensors and name not in slots]
        return tensors, spare

    def losses(self) -> Iterator[str]:
        """The warnings for whoever takes the `floats`."""
        if self.run_time_scales:
            yield scales_warning(len(self.run_time_scales))
        if self.modules:
            yield dequantised_warning({module.form.scheme.name for module in self.modules.values()})


def scales_warning(count: int) -> str:
    return Coded(_LEFT_OUT, f"The source's {count} scales for activations and the kv cache are left out.")


def dequantised_warning(schemes: Collection[str]) -> str:
    return Coded(
        _DEQUANTISED,
        f"The checkpoint is quantised ({', '.join(sorted(schemes))}). Its matrices are dequantised, which does not "
        "restore what rounding took.",
    )


def without_losses(warnings: Iterable[str]) -> tuple[str, ...]:
    """A model's warnings, for an export that keeps its codes and scales."""
    return tuple(warning for warning in warnings if code_of(warning) not in (_DEQUANTISED, _LEFT_OUT))


def undeclared(config: Mapping[str, Any]) -> dict[str, Any]:
    """config.json for the unquantised checkpoint."""
    kept = {key: value for key, value in config.items() if key not in DECLARING_KEYS}
    return kept | ({"text_config": undeclared(text)} if isinstance(text := kept.get("text_config"), Mapping) else {})


def is_quantized(stored: Mapping[str, Tensor]) -> bool:
    """By names and dtypes alone, so it also tells schemes that `decode` refuses."""
    dtypes = set(map(attrgetter("dtype"), stored.values()))
    if E4M3 in dtypes or E5M2 in dtypes:
        return True
    if all(dtype.kind not in "iu" for dtype in dtypes):
        return False
    whole_numbers = (name for name, tensor in stored.items() if tensor.dtype.kind in "iu")
    return any(name.endswith(_CODES) or ".quant_state." in name for name in whole_numbers)


def is_in_force(stored: Mapping[str, Tensor], config: Fields) -> bool:
    """Whether a consumer computes anything quantised: there are codes, or the declaration needs none."""
    if is_quantized(stored):
        return True
    if (stated := stated_in(config)).values:
        return effect_on_floats(stated) is not None
    return any(name.endswith((".k_scale", ".kv_scale")) for name in stored)  # A side file declares these.


def _declared_scales(
    names: Iterable[str], stored: Mapping[str, Tensor], config: Fields, folder: Location | None
) -> list[str]:
    """Those of `names` that a quantiser wrote: for a cache that is declared, or for the activations of a matrix."""
    has_cache = declares_kv_cache(config, folder)
    rounds_activations = effect_on_floats(stated_in(config)) == "activations"

    def is_scale(name: str) -> bool:
        if name.endswith(_OF_THE_CACHE):
            return has_cache
        module = name.rpartition(".")[0]
        owners = [name.removesuffix("_input_scale")]
        if stored[name].size == 1:
            owners += [module + suffix for suffix in _CODES]
        matrices = {owner: stored[owner] for owner in owners if owner in stored and len(stored[owner].shape) > 1}
        return is_quantized(matrices) or (rounds_activations and bool(matrices))

    return list(filter(is_scale, names))


def decode(
    stored: Mapping[str, Tensor], config: Fields, folder: Location | None, where: str, by_name: bool = False
) -> Decoded:
    """`config` is config.json, and `folder` holds the side files in which some tools declare their scheme.

    `by_name` says that no family knows the model, so that its own parameters may have any name.
    """
    plain = dict(stored)
    names = [name for name in stored if name.endswith(_RUN_TIME_SCALES)]
    if by_name and names:
        names = _declared_scales(names, stored, config, folder)
    run_time_scales = {name: plain.pop(name) for name in names}
    if not is_quantized(stored):
        refuse_rounding_at_run_time(stated_in(config))
        return Decoded(plain, {}, run_time_scales, Declaration())
    from .bitsandbytes import take_bitsandbytes
    from .fp4 import take_mxfp4, take_nvfp4
    from .fp8 import take_fp8
    from .gptq_awq import take_gptq_or_awq
    from .integers import take_integers
    from .modelopt_int4 import take_modelopt_int4

    declared = read_declaration(config, folder)
    refuse_by_tensor_names(stored, where)
    modules = {
        **take_bitsandbytes(plain),
        **take_nvfp4(plain, run_time_scales),
        **(take_modelopt_int4(plain) if declared.pairs_rows else {}),
        **take_mxfp4(plain),
        **take_integers(plain, declared),
        **take_fp8(plain, run_time_scales, declared),
        **(take_gptq_or_awq(plain, declared.packing) if declared.packing else {}),
    }
    if stray := next((tensor for name, tensor in plain.items() if name.endswith(".qweight")), None):
        raise InputError(
            f"{stray.label} is packed, but no quantization_config says how. Fetch the checkpoint's "
            "quantize_config.json, or add --set quantization_config.quant_method=gptq (or awq)."
        )
    return Decoded(plain, modules, run_time_scales, declared)

"""Checkpoints that are already quantised. Their matrices become lazy fp32 products of values and scales."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ...common.errors import InputError
from ...common.fields import Fields
from ...storage.location import Location
from ...tensors.tensor import Tensor
from .declaration import Fp8, read_declaration, refuse_by_tensor_names
from .fp8 import take_fp8
from .packed import take_packed

_RUN_TIME_SCALES = (
    *(f".{what}_scale" for what in ("input", "output", "activation", "q", "k", "v", "kv", "prob")),
    ".input_scale_ub",
)


class Dequantized(NamedTuple):
    plain: dict[str, Tensor]
    """The tensors that were not quantised."""
    scaled: dict[str, Tensor]
    """FP8 weights, in the shape in which they are stored."""
    unpacked: dict[str, Tensor]
    """GPTQ and AWQ weights, as [out, in]."""
    warnings: list[str]


def dequantized(raw: Mapping[str, Tensor], config: Fields, folder: Location | None, where: str) -> Dequantized:
    """Decide module by module, since heads, routers and embeddings usually stay as they were."""
    declared = read_declaration(config, folder)
    refuse_by_tensor_names(raw, where)
    plain = {name: tensor for name, tensor in raw.items() if not name.endswith(_RUN_TIME_SCALES)}
    warnings = []
    if left_out := len(raw) - len(plain):
        warnings.append(f"The source's {left_out} scales for activations and the kv cache are not carried over.")
    scaled = take_fp8(plain, declared if isinstance(declared, Fp8) else Fp8())
    unpacked = {} if isinstance(declared, Fp8) else take_packed(plain, declared)
    if stray := next((tensor for name, tensor in plain.items() if name.endswith(".qweight")), None):
        raise InputError(
            f"{stray.label} is packed, but no quantization_config says how. Fetch the checkpoint's "
            "quantize_config.json, or add --set quantization_config.quant_method=gptq (or awq)."
        )
    if scaled or unpacked:
        warnings.append(
            f"The checkpoint is quantised ({'FP8' if isinstance(declared, Fp8) else declared.name}). Its "
            f"{len(scaled) + len(unpacked)} matrices are multiplied out, which does not restore what rounding took."
        )
    return Dequantized(plain, scaled, unpacked, warnings)

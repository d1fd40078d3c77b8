"""The quantisation schemes that users ask for, and that no converter can write from the weights alone."""

from __future__ import annotations

from collections.abc import Iterable

from ..common.errors import UnsupportedError

CALIBRATED = "needs activation ranges, which only calibration on data gives: NVIDIA's ModelOpt does that"
_GPU_LAYOUT = "is stored in a layout that depends on the GPU, so only the machine that builds the engine can write it"
_REFUSED = {
    **dict.fromkeys(("awq", "int4-awq", "w4a16-awq", "w4a8-awq", "nvfp4", "fp4", "fp8-per-tensor"), CALIBRATED),
    **dict.fromkeys(("smoothquant", "sq", "int8-sq", "w8a8", "w8a8-sq"), CALIBRATED),
    **dict.fromkeys(("gptq", "int4-gptq", "int8-gptq", "w4a16-gptq", "w8a16-gptq"), _GPU_LAYOUT),
}


def parse_scheme(value: object, offered: Iterable[str]) -> str:
    """The value of --quant, if it is among those that a target offers."""
    names = list(offered)
    if reason := _REFUSED.get(str(value).lower().replace("_", "-")):
        raise UnsupportedError(f"--quant {value} {reason}. weightcast writes {', '.join(names)}.")
    if str(value) not in names:
        raise ValueError(f"one of {', '.join(names)}")
    return str(value)

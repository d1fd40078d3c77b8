"""The quantisation schemes by name: what a weight costs in each, and which GPUs have kernels for it.

The GPUs are those of TensorRT-LLM's hardware support matrix and of its engine builder, in release 1.3.0rc3.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

GENERATIONS = {
    "ampere": "Ampere (A100, A10)",
    "ada": "Ada (L4, L40S, RTX 40)",
    "hopper": "Hopper (H100, H200)",
    "blackwell": "Blackwell (B200, B300)",
    "rtx-blackwell": "RTX Blackwell (RTX 50, RTX PRO 6000)",
}


@dataclass(frozen=True)
class Scheme:
    name: str
    summary: str
    bits: float
    """For each weight, scales included, at the usual size of a group."""
    activations: Literal["fp8-token", "fp8-group", "fp8-tensor", "nvfp4"] | None = None
    """What the GPU rounds a matrix's input to, and what shares a scale. None if the input stays in 16 bits."""
    needs_data: bool = False
    """Whether writing it takes calibration."""
    serve_gpus: tuple[str, ...] = ()
    """The generations on which TensorRT-LLM's PyTorch backend serves a Hugging Face folder in this scheme."""
    engine_gpus: tuple[str, ...] = ()
    """Those for which trtllm-build makes an engine from a checkpoint in this scheme."""


_BEFORE_BLACKWELL = ("ampere", "ada", "hopper")
_BLACKWELL = ("blackwell", "rtx-blackwell")
_FP8 = ("ada", "hopper", *_BLACKWELL)

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", "e4m3, a scale for each row", 8, "fp8-token", False, ("hopper",), ("ada", "hopper")),
        Scheme("fp8-block", "e4m3, a scale for each block", 8, "fp8-group", False, ("hopper", "blackwell")),
        Scheme("fp8-static", "e4m3, one scale for a matrix", 8, "fp8-tensor", True, _FP8, _FP8),
        Scheme("nvfp4", "e2m1, an e4m3 scale for 16 inputs", 4.5, "nvfp4", True, _BLACKWELL, _BLACKWELL),
        Scheme("mxfp4", "e2m1, a power of two for 32 inputs", 4.25, serve_gpus=("hopper", *_BLACKWELL)),
        Scheme("int4-group", "int4, a scale for each group of inputs", 4.125, engine_gpus=_BEFORE_BLACKWELL),
        Scheme("gptq", "GPTQ's integers, with zero points", 4.15625, engine_gpus=_BEFORE_BLACKWELL),
        Scheme("awq", "AWQ's int4, with zero points", 4.15625, engine_gpus=_BEFORE_BLACKWELL),
        Scheme("int8", "int8, a scale for each row or group", 8),
        Scheme("int8-wo", "int8, rounded by trtllm-build", 8, engine_gpus=_BEFORE_BLACKWELL),
        Scheme("int4-wo", "int4, rounded by trtllm-build", 4, engine_gpus=_BEFORE_BLACKWELL),
        Scheme("bnb-4bit", "bitsandbytes' NF4 or FP4", 4.127),
        Scheme("bnb-int8", "bitsandbytes' int8", 8),
    )
}


def named_generations(generations: Iterable[str]) -> str:
    """As a phrase: "Ada (...) and Hopper (...)"."""
    *others, last = (GENERATIONS[name] for name in generations)
    return f"{', '.join(others)} and {last}" if others else last

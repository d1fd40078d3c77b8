"""The quantisation schemes by name. No other code compares a name: it asks a scheme's grids about their form."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from ..tensors.dtypes import E4M3, E8M0, F16, F32, I8, U8, DType
from .grid import FP4, FP8, INT4, INT8, IQ4, UINT4, Codes, Grid

METHODS = ("nearest", "search", "gptq")
"""The ways of choosing a scheme's scales and codes."""


@dataclass(frozen=True)
class Scheme:
    name: str
    weights: Grid
    """For a scheme that is only read, the usual grid. A quantised tensor knows its own."""
    activations: Grid | None = None
    """What a GPU rounds a matrix's input to. None if the input stays in 16 bits."""
    targets: tuple[str, ...] = ()
    """Those whose `--quant` offers it."""
    algorithm: str | None = None
    """Its `quant_algo` in ModelOpt and TensorRT-LLM."""
    by_builder: bool = False
    """Whether weights are stored as floats, for trtllm-build to round."""

    @property
    def needs_data(self) -> bool:
        """Whether the scale of its activations must be calibrated."""
        return self.activations is not None and self.activations.has_tensor_scale

    def __str__(self) -> str:
        return self.name


FP8_ROWS = Grid(FP8, least_scale=1 / (448 * 512))  # TensorRT-LLM's floor
FP8_TENSOR = Grid(FP8, rows=None)
NVFP4 = Grid(FP4, columns=16, scales=FP8_TENSOR)
MXFP4 = Grid(FP4, columns=32, scales=E8M0)
_GPTQ = Grid(UINT4, columns=128, scales=F16, zeros=U8)
YALM_INT4 = Grid(UINT4, columns=32, zeros=F32, least_scale=2.0**-26)


def _signed(codes: Codes, columns: int, scales: DType | Grid = F16) -> Grid:
    return Grid(codes, columns=columns, scales=scales, signed_scales=True)


def _with_minimums(bits: int, columns: int, scales: DType | Grid = F16) -> Grid:
    return Grid(Codes(U8, bits), columns=columns, scales=scales, minimums=scales)


Q4_0, Q5_0, Q8_0 = (_signed(Codes(I8, bits), 32) for bits in (4, 5, 8))
Q4_1, Q5_1 = (_with_minimums(bits, 32) for bits in (4, 5))
Q2_K = _with_minimums(2, 16, Grid(UINT4, columns=16, scales=F16))
Q3_K = _signed(Codes(I8, 3), 16, _signed(Codes(I8, 6), 16))
Q4_K, Q5_K = (_with_minimums(bits, 32, Grid(Codes(U8, 6), columns=8, scales=F16)) for bits in (4, 5))
Q6_K = _signed(Codes(I8, 6), 16, _signed(INT8, 16))
IQ4_NL = _signed(IQ4, 32)
IQ4_XS = _signed(IQ4, 32, _signed(Codes(I8, 6), 8))
NVFP4_BLOCKS = Grid(FP4, columns=16, scales=E4M3)
"""NVFP4 as GGUF's blocks hold it. The scale of the whole matrix is a tensor of its own there."""

_GPU_TARGETS = ("hf", "trtllm")

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", FP8_ROWS, FP8_ROWS, _GPU_TARGETS, "FP8_PER_CHANNEL_PER_TOKEN"),
        Scheme("fp8-block", Grid(FP8, 128, 128), replace(FP8_ROWS, columns=128), ("hf",)),
        Scheme("fp8-static", FP8_TENSOR, FP8_TENSOR, _GPU_TARGETS, "FP8"),
        Scheme("nvfp4", NVFP4, NVFP4, _GPU_TARGETS, "NVFP4"),
        Scheme("nvfp4-wo", NVFP4, targets=("hf",), algorithm="W4A16_NVFP4"),
        Scheme("mxfp4", MXFP4, targets=("hf",)),
        Scheme(
            "int4-group",
            Grid(INT4, columns=128, signed_scales=True, least_scale=2.0**-126),
            targets=_GPU_TARGETS,
            algorithm="W4A16_AWQ",
        ),
        Scheme("int8-wo", Grid(INT8), None, ("trtllm",), "W8A16", by_builder=True),
        Scheme("int4-wo", Grid(INT4), None, ("trtllm",), "W4A16", by_builder=True),
        Scheme("gptq", _GPTQ),
        Scheme("awq", _GPTQ),
        Scheme("bnb-4bit", Grid(FP4, columns=64)),
        Scheme("bnb-int8", Grid(INT8)),
        Scheme("int8", Grid(INT8, columns=64, least_scale=2.0**-126), targets=("yalm",)),
        Scheme("int4", YALM_INT4, targets=("yalm",)),
        Scheme("q8_0", Q8_0, targets=("gguf",)),
        Scheme("q4_0", Q4_0, targets=("gguf",)),
        Scheme("q4_1", Q4_1),
        Scheme("q5_0", Q5_0),
        Scheme("q5_1", Q5_1),
        Scheme("q2_k", Q2_K),
        Scheme("q3_k", Q3_K),
        Scheme("q4_k", Q4_K),
        Scheme("q5_k", Q5_K),
        Scheme("q6_k", Q6_K),
        Scheme("iq4_nl", IQ4_NL),
        Scheme("iq4_xs", IQ4_XS),
    )
}
UNNAMED = Scheme("quantised", Grid(INT8))
"""That of quantised scales, and of what an algorithm has just rounded."""


def offered_by(target: str) -> tuple[str, ...]:
    return tuple(name for name, scheme in SCHEMES.items() if target in scheme.targets)


@functools.cache
def weights_only(scheme: Scheme) -> Scheme:
    """The scheme for a source that leaves its activations in 16 bits."""
    return replace(scheme, activations=None)


def fp8_scheme(grid: Grid) -> Scheme:
    """The scheme of FP8 weights, by what shares a scale."""
    if grid.is_per_tensor:
        return SCHEMES["fp8-static"]
    return SCHEMES["fp8" if grid.is_per_row else "fp8-block"]

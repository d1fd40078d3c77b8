"""The quantisation schemes that can be written with no GPU and no calibration data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...common.errors import UnsupportedError
from ...tensors.compose import full
from ...tensors.dtypes import DType
from ...tensors.quantize import pack_int4, quantize
from ...tensors.tensor import Tensor
from ..schemes import CALIBRATED
from .mapping import Mapping

SCHEMES = {"fp8": "FP8_PER_CHANNEL_PER_TOKEN", "int4-group": "W4A16_AWQ", "int8-wo": "W8A16", "int4-wo": "W4A16"}
KV_CACHE_SCHEMES = ("fp8",)
GROUP_SIZES = (128, 64)
_TILE = 64


def parse_kv_cache(value: Any) -> str:
    if value in ("int8", "nvfp4"):
        raise UnsupportedError(f"--kv-cache {value} {CALIBRATED}. weightcast writes fp8.")
    if value not in KV_CACHE_SCHEMES:
        raise ValueError("fp8")
    return str(value)


@dataclass(frozen=True)
class Quantization:
    scheme: str | None = None
    kv_cache: str | None = None
    group: int = GROUP_SIZES[0]
    """The inputs that share a scale, in int4-group."""

    def keys(self) -> dict[str, Any]:
        """The fewest keys: they differ between releases, and an unknown one is an error."""
        keys: dict[str, Any] = {
            "quant_algo": SCHEMES[self.scheme] if self.scheme else None,
            "kv_cache_quant_algo": self.kv_cache and self.kv_cache.upper(),
        }
        if self.scheme == "int4-group":
            keys |= {"group_size": self.group, "has_zero_point": False, "pre_quant_scale": True}
        return keys

    def store(self, matrix: Tensor, dtype: DType) -> dict[str, Tensor]:
        """What stands for a whole matrix, by name. The rows of each follow the matrix's."""
        if self.scheme == "fp8":
            return dict(zip(("weight", "per_channel_scale"), quantize(matrix, "fp8"), strict=True))
        if self.scheme == "int4-group":
            values, scales = quantize(matrix, "int4", self.group)
            return {"weight": pack_int4(values), "weights_scaling_factor": scales}
        return {"weight": matrix.astype(dtype)}

    def input_scales(self, weight: Tensor, dtype: DType) -> dict[str, Tensor]:
        """AWQ's factors on the inputs of a rank's matrix. Plain rounding leaves them at 1."""
        return {"prequant_scaling_factor": full((weight.columns,), 1, dtype)} if self.scheme == "int4-group" else {}

    def faults(self, config: Config, mapping: Mapping) -> Iterator[str]:
        """The integer kernels work in tiles. For other sizes the loader expects a padding that nothing produces."""
        if self.scheme in (None, "fp8"):
            return
        attention, experts, tp = config.layers[0].attention, config.layers[0].experts, mapping.tp
        tile = self.group if self.scheme == "int4-group" else _TILE
        kv_heads = max(attention.kv_heads, tp)
        for what, size, ranks in (
            ("the hidden size", config.hidden_size, tp),
            ("the rows of attention.qkv", (attention.heads + 2 * kv_heads) * attention.head_dim, tp),
            ("the columns of attention.dense", attention.heads * attention.head_dim, tp),
            ("the width of mlp.fc and mlp.proj", config.layers[0].mlp.width, mapping.moe_tp),
            ("the width of the shared expert", experts.shared.width if experts and experts.shared else 0, tp),
        ):
            if size % (tile * ranks):
                yield f"--quant {self.scheme} needs {what} ({size}) to be a multiple of {tile} x {ranks} ranks"

    def caveats(self) -> Iterator[str]:
        if self.scheme == "int4-group":
            yield (
                "--quant int4-group is not calibrated: it has AWQ's layout but plain rounding, which loses more "
                "accuracy than AWQ. `weightcast verify` reports the cost."
            )
        if self.kv_cache:
            yield "--kv-cache fp8 is not calibrated: its scale is 1, so keys and values beyond 448 are clipped."

    def notes(self) -> Iterator[str]:
        if self.scheme in ("int8-wo", "int4-wo"):
            yield (
                f"With --quant {self.scheme} the weights are stored unquantised: trtllm-build quantises them for its "
                "own GPU. The engine is smaller; this checkpoint is not."
            )
        if self.scheme == "fp8":
            yield "TensorRT-LLM has the kernels for --quant fp8 on Ada and Hopper GPUs (SM 89 and 90)."

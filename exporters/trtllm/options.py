"""The options of `export trtllm`."""

from __future__ import annotations

from dataclasses import dataclass

from ...canonical.model import DecoderModel
from ...common.errors import InputError
from ...common.fields import count
from ...quantization.schemes import offered_by
from ...tensors.dtypes import F16, F32, DType
from ..base import option
from ..schemes import QuantOptions, quant_option


@dataclass(frozen=True)
class TrtllmOptions(QuantOptions):
    tp: int = option(1, "Tensor-parallel size: the GPUs that share each layer.", kind=count)
    pp: int = option(1, "Pipeline-parallel size. It need not divide the layer count.", kind=count)
    parallel_embedding: str | None = option(
        None, "Split the embedding over the tp ranks, along this axis.", choices=("vocab", "hidden")
    )
    moe_tp: int | None = option(None, "Slices of each expert. Default: tp / moe-ep.", kind=count)
    moe_ep: int | None = option(None, "Groups of experts. Default: tp / moe-tp, or else 1.", kind=count)
    quant: str | None = quant_option(
        "Round the layers' matrices, or keep the source's codes.", ("keep", "none", *offered_by("trtllm"))
    )

    def dtype_with(self, model: DecoderModel, is_quantised: bool) -> DType:
        """The quantised kernels take 16-bit activations only."""
        dtype = self.dtype_for(model)
        if dtype != F32 or not is_quantised:
            return dtype
        if self.dtype:
            raise InputError("TensorRT-LLM's quantised kernels do not compute in fp32. Use --dtype fp16 or bf16.")
        return F16

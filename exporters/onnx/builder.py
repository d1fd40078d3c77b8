"""A graph under construction, with the operations that all parts use.

Activations are [tokens, width], so that Gemm can multiply by the weights as the source stores them. They regain their
batch axis only for attention and the logits.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.parts.norm import Norm
from ...runtime_formats.onnx import Graph, Value
from ...tensors.dtypes import DType

I64 = np.dtype(np.int64)
BATCH, NEW, PAST, TOTAL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"


class Builder:
    def __init__(self, model: DecoderModel, dtype: DType) -> None:
        self.config, self.dtype = model.config, dtype
        self.graph = graph = Graph(weights={name: tensor.astype(dtype) for name, tensor in model.tensors.items()})
        self.op, self.constant = graph.op, graph.constant
        lengths = {"input_ids": NEW, "attention_mask": TOTAL, "position_ids": NEW}
        graph.inputs += [Value(name, I64, [BATCH, length]) for name, length in lengths.items()]
        self.batch_shape = self.op("Shape", "input_ids")
        # Callers that count positions from the mask give padding the position -1.
        self.positions = self.op("Max", "position_ids", self.constant(0))

    def norm(self, name: str, norm: Norm, x: str) -> str:
        if not norm.gain:
            gain = self._ones_for(x)
        else:
            gain = self.op("Add", f"{name}.weight", self.number(1)) if norm.offset else f"{name}.weight"
        return self._normalized(name, norm, x, gain, *self.bias(name))

    def norm_of_each_head(self, name: str, norm: Norm, x: str, heads: int, size: int) -> str:
        """The operators take one gain for all rows, so here the gains are applied afterwards."""
        by_head = self.reshape(x, [-1, size])
        x = self.reshape(self._normalized(name, norm, by_head, self._ones_for(by_head)), [-1, heads * size])
        if norm.gain:
            x = self.op("Mul", x, self.op("Add", f"{name}.weight", self.number(int(norm.offset))))
        return self.op("Add", x, f"{name}.bias") if norm.bias else x

    def _normalized(self, name: str, norm: Norm, *inputs: str) -> str:
        kind = "RMSNormalization" if norm.kind == "rms" else "LayerNormalization"
        return self.op(kind, *inputs, name=name, epsilon=float(norm.eps))

    def _ones_for(self, x: str) -> str:
        return self.op("Expand", self.number(1), self.op("Shape", x, start=-1))

    def scaled(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.op("Mul", x, self.number(factor))

    def channels(self, x: str, start: int, end: int) -> str:
        """A range of the last axis."""
        return self.op("Slice", x, self.constant([start]), self.constant([end]), self.constant([-1]))

    def linear(self, name: str, x: str, weight: str = "") -> str:
        return self.op("Gemm", x, weight or f"{name}.weight", *self.bias(name), name=name, transB=1)

    def bias(self, name: str) -> list[str]:
        return [f"{name}.bias"] if f"{name}.bias" in self.graph.weights else []

    def batched(self, x: str, width: int) -> str:
        """Shape inference cannot see through this reshape, and Attention fails to load without the width."""
        x = self.op("Reshape", x, self.op("Concat", self.batch_shape, self.constant([width]), axis=0))
        self.graph.declared.append(Value(x, self.dtype, [BATCH, NEW, width]))
        return x

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", x, self.constant(shape))

    def number(self, value: float) -> str:
        return self.constant(value, self.dtype)

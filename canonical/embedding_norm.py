"""Folding the norm that follows an embedding into its table, for targets that have no such norm."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..tensors.dtypes import F32, F64, Array
from ..tensors.tensor import Tensor
from . import rewrite
from .model import DecoderModel
from .parts.norm import Norm


def fold_embedding_norm(model: DecoderModel) -> DecoderModel:
    """Without learned positions the norm sees one row of the table at a time. Folding it unties the head."""
    embedding = model.config.embedding
    if embedding.norm is None or embedding.learned_positions:
        return model
    model = rewrite.untie(rewrite.fold_embedding_scale(rewrite.fold_projections(model)))
    tensors = dict(model.tensors)
    gain, bias = tensors.pop("embed_norm.weight", None), tensors.pop("embed_norm.bias", None)
    tensors["embed.weight"] = _NormedRows(model["embed.weight"], embedding.norm, gain, bias)
    return replace(model, config=model.config.with_embedding(norm=None), tensors=tensors)


class _NormedRows(Tensor):
    def __init__(self, table: Tensor, norm: Norm, gain: Tensor | None, bias: Tensor | None) -> None:
        super().__init__(table.shape, F32, [each for each in (table, gain, bias) if each])
        self.table, self.norm, self.gain, self.bias = table, norm, gain, bias

    def produce(self, row: int, column: int, out: Array) -> None:
        rows = self.table[row : row + len(out)].numpy(F32).astype(F64)
        if self.norm.kind == "layer":
            rows -= rows.mean(axis=1, keepdims=True)
        rows /= np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + self.norm.eps)
        if self.gain:
            rows *= self.gain.numpy(F32).astype(F64) + self.norm.offset
        if self.bias:
            rows += self.bias.numpy(F32)
        out[...] = rows[:, column : column + out.shape[1]]

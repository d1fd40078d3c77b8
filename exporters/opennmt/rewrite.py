"""Rewriting a model, without changing what it computes, into one that OpenNMT-py can hold.

There the head size is always hidden size / heads, scores are scaled by it, and some biases come only together.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.norm import Norm
from ...canonical.parts.tensor_spec import Role
from ...common.arithmetic import ceil_div
from ...tensors.compose import concat, pad, split
from ...tensors.dtypes import F32, DType
from ...tensors.tensor import Tensor

POSITIONS = 5000
"""The rows of OpenNMT-py's position table."""


def fitted_head_dim(config: Config) -> int:
    """The least head size to which both the heads and the hidden size can be padded."""
    attention = config.layers[0].attention
    return max(attention.head_dim, ceil_div(config.hidden_size, attention.heads))


def fit(model: DecoderModel, dtype: DType) -> DecoderModel:
    """Tensors come out in `dtype`, except that rescaled ones are fp32, so that they are not rounded a second time."""
    attention = model.config.layers[0].attention
    biased = attention.qkv_bias or attention.out_bias
    stored = rewrite.with_zero_biases(model, qkv=biased, out=biased, head=True)
    stored = rewrite.with_whole_norms(stored, bias=True)
    folded = rewrite.fold_residual_scale(rewrite.fold_logit_scale(rewrite.fold_embedding_norm(stored)))
    folded = _fold_score_scale(rewrite.fold_norm_offset(rewrite.fold_projections(folded)))
    folded = _fold_hidden_padding(_fold_embedding_scale(folded))
    plain = {tensor: tensor.astype(dtype) for tensor in stored.tensors.values()}
    tensors = {name: plain.get(tensor) or tensor.astype(F32) for name, tensor in folded.tensors.items()}
    return _padded(replace(folded, tensors=tensors))


def _scaled(model: DecoderModel, factor: float, role: Role) -> dict[str, Tensor]:
    """All tensors, those of one role times `factor`."""
    chosen = () if math.isclose(factor, 1) else (spec.name for spec in model.config.tensors() if spec.role == role)
    return {**model.tensors, **{name: model[name].map(lambda values: values * factor) for name in chosen}}


def _padded_hidden_size(config: Config) -> int:
    return config.layers[0].attention.heads * fitted_head_dim(config)


def _fold_score_scale(model: DecoderModel) -> DecoderModel:
    """Put into q whatever the model's scale differs from that of a padded head."""
    scale = fitted_head_dim(model.config) ** -0.5
    tensors = _scaled(model, model.config.layers[0].attention.score_scale / scale, "query")
    return replace(model, config=model.config.map_attention(lambda a: replace(a, scale=scale)), tensors=tensors)


def _fold_embedding_scale(model: DecoderModel) -> DecoderModel:
    """With a position table OpenNMT-py multiplies the embedding by sqrt(hidden size), so divide by that first."""
    config, embedding = model.config, model.config.embedding
    if embedding.learned_positions:
        embedding = replace(embedding, scale=embedding.scale / math.sqrt(_padded_hidden_size(config)))
    return rewrite.fold_embedding_scale(replace(model, config=replace(config, embedding=embedding)))


def _fold_hidden_padding(model: DecoderModel) -> DecoderModel:
    """Zeros in the hidden state lower its mean square, which each RMS norm's gain and epsilon must make up for."""
    config = model.config
    share = config.hidden_size / _padded_hidden_size(config)
    config = config.map(Norm, lambda norm: replace(norm, eps=norm.eps * share))
    return replace(model, config=config, tensors=_scaled(model, math.sqrt(share), "norm"))


def _padded(model: DecoderModel) -> DecoderModel:
    """Zeros fill each head, and then the hidden axis, to the fitted size."""
    old, head_dim = model.config.layers[0].attention.head_dim, fitted_head_dim(model.config)
    config = model.config.map_attention(lambda a: replace(a, head_dim=head_dim))
    config = replace(config, hidden_size=_padded_hidden_size(config))
    tensors = {}
    for spec in config.tensors():
        tensor, has_head_columns = model[spec.name], (spec.role, spec.kind) == ("attention_output", "weight")
        if head_dim > old and (spec.heads or has_head_columns):
            axis = 1 if has_head_columns else 0
            tensor = concat(
                [pad(head, head_dim, axis) for head in split(tensor, tensor.shape[axis] // old, axis)], axis
            )
        for axis, length in enumerate(spec.shape):
            tensor = pad(tensor, length, axis)
        tensors[spec.name] = tensor
    return replace(model, config=config, tensors=tensors)

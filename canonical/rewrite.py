"""Rewrites that remove a feature from a model, or add an empty one, without changing what it computes.

They let a target take a model that it could not express as stored. Folded tensors are computed in fp32, so the
exporter's cast is their only rounding. Each rewrite returns the model itself if there is nothing to do.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..tensors.compose import concat, full
from ..tensors.dtypes import F32, F64, Array
from ..tensors.tensor import Tensor
from .config import Config
from .model import DecoderModel
from .parts.attention import Attention
from .parts.experts import Experts
from .parts.layer import Sublayer
from .parts.mlp import Mlp
from .parts.norm import Norm
from .parts.rope import YarnScaling

_NEUTRAL = {"weight": 1, "bias": 0}


def untie(model: DecoderModel) -> DecoderModel:
    """Give the head a name of its own. It stays the same tensor as the embedding."""
    if not model.config.head.tied:
        return model
    return _rebuilt(model, model.config.with_head(tied=False), {"head.weight": model.head})


def with_norm_offset(model: DecoderModel, offset: bool) -> DecoderModel:
    """Store each norm's gain less 1, as Gemma does, or else whole."""

    def gainless_if_it_differs(norm: Norm) -> Norm:
        return norm if norm.offset == offset else replace(norm, gain=False, offset=False)

    config = model.config.map(Norm, lambda norm: replace(norm, offset=offset and norm.gain))
    if config == model.config:
        return model
    differing = model.tensors.keys() - model.config.map(Norm, gainless_if_it_differs).shapes().keys()
    shift = -1 if offset else 1
    return _rebuilt(model, config, {name: model[name].map(lambda gain: gain + shift) for name in differing})


def fold_norm_offset(model: DecoderModel) -> DecoderModel:
    return with_norm_offset(model, False)


def fold_embedding_scale(model: DecoderModel) -> DecoderModel:
    """Multiply the embedding by its scale. That unties the head, which is not scaled."""
    scale = model.config.embedding.scale
    if scale == 1:
        return model
    tensors = {"embed.weight": model["embed.weight"].map(lambda rows: rows * scale), "head.weight": model.head}
    return _rebuilt(model, model.config.with_embedding(scale=1.0).with_head(tied=False), tensors)


def fold_logit_scale(model: DecoderModel) -> DecoderModel:
    """Multiply the head by the scale on the logits. That unties it from the embedding."""
    scale = model.config.head.scale
    if scale == 1:
        return model
    model = untie(model)
    factors = {spec.name: scale for spec in model.config.tensors() if spec.role == "lm_head"}
    return _scaled(model, model.config.with_head(scale=1.0), factors)


def fold_yarn_magnitude(model: DecoderModel) -> DecoderModel:
    """Multiply the gains of q's and k's norms by the magnitude, in the channels that rope turns.

    It takes a model whose attention has one such gain for all heads, without a bias, and one rope in all layers.
    """
    scaling = model.config.find(YarnScaling)
    if scaling is None or scaling.magnitude == 1:
        return model
    model = fold_norm_offset(model)
    gains = {}
    for spec in model.config.tensors():
        if spec.rotary and spec.role == "norm":
            gain, turned = model[spec.name].astype(F32), spec.rotary.dims
            gains[spec.name] = concat([gain[:turned].map(lambda values: values * scaling.magnitude), gain[turned:]])
    config = model.config.map(YarnScaling, lambda each: replace(each, magnitude=1.0))
    return replace(_rebuilt(model, config, gains), source_dtype=model.dtype)


def fold_attention_scale(model: DecoderModel) -> DecoderModel:
    """Multiply q so that scores take the usual scale. A norm or a clamp on q, or scaled ALiBi, stands in the way."""

    def folds(attention: Attention) -> bool:
        in_the_way = attention.qk_norm or attention.qkv_clip or (attention.alibi and attention.alibi.scaled)
        return attention.has_own_scale and not in_the_way

    config, factors = model.config, {}
    for spec in config.tensors():
        if spec.role == "query" and spec.layer is not None:
            attention = config.layers[spec.layer].find(Attention)
            if attention and folds(attention):
                factors[spec.name] = attention.score_scale * attention.head_dim**0.5
    return _scaled(model, config.map_attention(lambda a: replace(a, scale=None) if folds(a) else a), factors)


def fold_residual_scale(model: DecoderModel) -> DecoderModel:
    """Multiply each sublayer's last projections by its scale. An output norm stands in the way."""

    def folds(sublayer: Sublayer) -> bool:
        return sublayer.scale != 1 and not sublayer.after and not any(e.branch_norm for e in sublayer.find_all(Experts))

    config = model.config
    factors = {
        f"layers.{index}.{spec.name}": sublayer.scale
        for index, layer in enumerate(config.layers)
        for sublayer in filter(folds, layer.sublayers)
        for spec in sublayer.tensors(config.hidden_size)
        if spec.is_output
    }
    return _scaled(model, config.map(Sublayer, lambda each: replace(each, scale=1.0) if folds(each) else each), factors)


def with_whole_norms(model: DecoderModel, *, bias: bool) -> DecoderModel:
    """Give gains of one to the norms that have none, and with `bias`, a bias of zero to each LayerNorm."""
    config = model.config.map(Norm, lambda n: replace(n, gain=True, bias=n.bias or (bias and n.kind == "layer")))
    return _with_neutral(model, config)


def fold_projections(model: DecoderModel) -> DecoderModel:
    """Multiply OPT-350m's two projections into the embedding and the head, which unties them."""
    if model.config.embedding.projected_from is None:
        return model
    tensors = {
        "embed.weight": _Product(model["embed.weight"], model["project_in.weight"].T),
        "head.weight": _Product(model.head, model["project_out.weight"]),
    }
    return _rebuilt(model, model.config.with_embedding(projected_from=None).with_head(tied=False), tensors)


def fold_embedding_norm(model: DecoderModel) -> DecoderModel:
    """Apply the norm after the embedding to its table, which unties the head. Learned positions stand in the way."""
    embedding = model.config.embedding
    if embedding.norm is None or embedding.learned_positions:
        return model
    model = untie(fold_embedding_scale(fold_projections(model)))
    tensors = dict(model.tensors)
    gain, bias = tensors.pop("embed_norm.weight", None), tensors.pop("embed_norm.bias", None)
    tensors["embed.weight"] = _NormedRows(model["embed.weight"], embedding.norm, gain, bias)
    return replace(model, config=model.config.with_embedding(norm=None), tensors=tensors)


def with_zero_biases(
    model: DecoderModel, *, qkv: bool = False, out: bool = False, mlp: bool = False, head: bool = False
) -> DecoderModel:
    """Add zeros for those of the chosen biases that the model lacks."""
    config = model.config.map_attention(lambda a: replace(a, qkv_bias=a.qkv_bias or qkv, out_bias=a.out_bias or out))
    config = config.map(Mlp, lambda m: replace(m, bias=m.bias or mlp))
    config = config.with_head(bias=config.head.bias or head)
    return _with_neutral(model, config)


def _with_neutral(model: DecoderModel, config: Config) -> DecoderModel:
    """Add the tensors that only `config` has, as gains of one and biases of zero."""
    if config == model.config:
        return model
    added = (spec for spec in config.tensors() if spec.name not in model.tensors)
    return _rebuilt(model, config, {spec.name: full(spec.shape, _NEUTRAL[spec.kind], model.dtype) for spec in added})


def without_neutral(model: DecoderModel, config: Config) -> DecoderModel:
    """Leave out the tensors that `config` lacks, if they are all gains of one and biases of zero. It reads those."""
    kept = config.shapes()
    dropped = (spec for spec in model.config.tensors() if spec.name not in kept)
    is_neutral = all((model[spec.name].numpy(F32) == _NEUTRAL[spec.kind]).all() for spec in dropped)
    return _rebuilt(model, config, {}) if is_neutral else model


def _scaled(model: DecoderModel, config: Config, factors: Mapping[str, float]) -> DecoderModel:
    def times(tensor: Tensor, factor: float) -> Tensor:
        return tensor.map(lambda values: values * factor)

    if not factors:
        return model
    scaled = {name: times(model[name], factor) for name, factor in factors.items()}
    return replace(_rebuilt(model, config, scaled), source_dtype=model.dtype)


def _rebuilt(model: DecoderModel, config: Config, changed: Mapping[str, Tensor]) -> DecoderModel:
    tensors = {**model.tensors, **changed}
    return replace(model, config=config, tensors={name: tensors[name] for name in config.shapes()})


class _Product(Tensor):
    """A tall matrix times a small one.

    BLAS sums in an order that depends on the block and the machine. In fp64 that moves only bits which the rounding
    to fp32 discards, short of a tie.
    """

    def __init__(self, tall: Tensor, small: Tensor) -> None:
        super().__init__((tall.rows, small.columns), F32, [tall, small])
        self.tall, self.small = tall, small
        self.block_bytes = max(tall.block_bytes, small.size * F32.itemsize)

    def produce(self, row: int, column: int, out: Array) -> None:
        left = self.tall[row : row + len(out)].numpy(F32).astype(F64)
        out[...] = left @ self.small[:, column : column + out.shape[1]].numpy(F32).astype(F64)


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

"""Rewrites that remove a feature from a model, or add an empty one, without changing what it computes.

They let a target take a model that it could not express as stored. Folded tensors are computed in fp32, so the
exporter's cast is their only rounding. Each rewrite returns the model itself if there is nothing to do.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..common.errors import UnsupportedError
from ..tensors.compose import zeros
from ..tensors.dtypes import F32, F64, Array
from ..tensors.tensor import Tensor
from .config import Config
from .model import Model
from .parts.mlp import Mlp
from .parts.norm import Norm


def untie(model: Model) -> Model:
    """Give the head a name of its own. It stays the same tensor as the embedding."""
    if not model.config.head.tied:
        return model
    return _rebuilt(model, model.config.with_head(tied=False), {"head.weight": model.head})


def with_norm_offset(model: Model, offset: bool) -> Model:
    """Store each norm's gain less 1, as Gemma does, or else whole."""
    norms = [norm for norm in model.config.find_all(Norm) if norm.gain]
    if all(norm.offset == offset for norm in norms):
        return model
    if len({norm.offset for norm in norms}) > 1:
        raise UnsupportedError("Some of this model's norms store their gain less 1, and others store it whole.")
    shift = -1 if offset else 1
    gains = (spec.name for spec in model.config.tensors() if (spec.role, spec.kind) == ("norm", "weight"))
    config = model.config.map(Norm, lambda norm: replace(norm, offset=offset and norm.gain))
    return _rebuilt(model, config, {name: model[name].map(lambda gain: gain + shift) for name in gains})


def fold_norm_offset(model: Model) -> Model:
    return with_norm_offset(model, False)


def fold_embedding_scale(model: Model) -> Model:
    """Multiply the embedding by its scale. That unties the head, which is not scaled."""
    scale = model.config.embedding.scale
    if scale == 1:
        return model
    tensors = {"embed.weight": model["embed.weight"].map(lambda rows: rows * scale), "head.weight": model.head}
    return _rebuilt(model, model.config.with_embedding(scale=1.0).with_head(tied=False), tensors)


def fold_projections(model: Model) -> Model:
    """Multiply OPT-350m's two projections into the embedding and the head, which unties them."""
    if model.config.embedding.projected_from is None:
        return model
    tensors = {
        "embed.weight": _Product(model["embed.weight"], model["project_in.weight"].T),
        "head.weight": _Product(model.head, model["project_out.weight"]),
    }
    return _rebuilt(model, model.config.with_embedding(projected_from=None).with_head(tied=False), tensors)


def with_zero_biases(
    model: Model, *, qkv: bool = False, out: bool = False, mlp: bool = False, head: bool = False
) -> Model:
    """Add zeros for those of the chosen biases that the model lacks."""
    config = model.config.map_attention(lambda a: replace(a, qkv_bias=a.qkv_bias or qkv, out_bias=a.out_bias or out))
    config = config.map(Mlp, lambda m: replace(m, bias=m.bias or mlp))
    config = config.with_head(bias=config.head.bias or head)
    if config == model.config:
        return model
    dtype = model.dtype
    added = {name: zeros(shape, dtype) for name, shape in config.shapes().items() if name not in model.tensors}
    return _rebuilt(model, config, added)


def _rebuilt(model: Model, config: Config, changed: Mapping[str, Tensor]) -> Model:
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

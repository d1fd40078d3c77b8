"""The form of a multi-token prediction layer."""

from __future__ import annotations

from dataclasses import replace

from .config import Config
from .parts.attention import Attention
from .parts.base import Op
from .parts.compressed_attention import CompressedAttention
from .parts.latent_attention import LatentAttention
from .parts.mlp import Mlp
from .parts.rope import Rope


def draft_config(config: Config, *, is_local: bool, is_dense: bool, theta: float | None) -> Config | None:
    """A model of one draft layer, made of the model's last attention and last MLP of those kinds, if it has both.

    In a sparse model it has an indexer. In DeepSeek V4 it has no compressor, and a plain rope with the base `theta`.
    """
    sublayers = [each for layer in reversed(config.layers) for each in layer.sublayers]
    attention = next((each for each in sublayers if _attends(each.op) and has_window(each.op) == is_local), None)
    mlps = (each for each in sublayers if not each.op.MIXES_TOKENS)
    mlp = next((each for each in mlps if isinstance(each.op, Mlp) or not is_dense), None)
    if attention is None or mlp is None:
        return None

    def uncompressed(op: CompressedAttention) -> CompressedAttention:
        return replace(op, compressor=None, indexer=None, rope=Rope(theta or op.rope.theta, op.rope.dims))

    layer = replace(config.layers[-1], sublayers=(attention, mlp))
    layer = layer.map(LatentAttention, lambda _: config.first(LatentAttention)).map(CompressedAttention, uncompressed)
    if is_dense:  # Step's clamps are each layer's own.
        layer = layer.map(Mlp, lambda op: replace(op, limit=None, limits_activation=False))
    return replace(config, layers=(layer,))


def has_window(op: Op) -> bool:
    return isinstance(op, Attention) and op.window is not None


def _attends(op: Op) -> bool:
    return isinstance(op, Attention | LatentAttention | CompressedAttention)

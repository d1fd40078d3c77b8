"""The form of a multi-token prediction layer."""

from __future__ import annotations

from dataclasses import replace

from .config import Config
from .parts.delta_net import DeltaNet
from .parts.latent_attention import LatentAttention


def draft_config(config: Config) -> Config:
    """A draft layer is of the kind of the model's last layer with attention. In a sparse model it has an indexer."""
    attending = [layer for layer in config.layers if not layer.find(DeltaNet)]
    layer = (attending or config.layers)[-1].map(LatentAttention, lambda _: config.first(LatentAttention))
    return replace(config, layers=(layer,))

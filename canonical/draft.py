"""The form of a multi-token prediction layer."""

from __future__ import annotations

from dataclasses import replace

from .config import Config
from .parts.delta_net import DeltaNet


def draft_config(config: Config) -> Config:
    """A draft layer is of the kind of the model's last layer with attention."""
    attending = [layer for layer in config.layers if not layer.find(DeltaNet)]
    return replace(config, layers=tuple(attending[-1:] or config.layers[-1:]))

"""The windows that the server's options give to an engine's layers."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...common.fields import count, list_of
from ...runtime_formats.text import read_yaml
from ...storage.location import Location

SERVER_FILE = "serve.yaml"


def with_windows(config: Config, file: Location) -> Config:
    """The server repeats its list over the layers."""
    options = read_yaml(file, "Correct it, or export the model again.")
    sizes = options.section("kv_cache_config").get("max_attention_window", list_of(count), ())

    def windowed(attention: Attention) -> Attention:
        size = next(repeated)
        return replace(attention, window=size if size < config.context else None)

    repeated = itertools.cycle(sizes or [config.context])
    return replace(config, layers=tuple(layer.map(Attention, windowed) for layer in config.layers))

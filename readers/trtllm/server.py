"""The windows that the server's options give to an engine's layers."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...common.errors import InputError
from ...common.fields import Fields, count, list_of
from ...runtime_formats.text import decode
from ...storage.location import Location

SERVER_FILE = "serve.yaml"


def with_windows(config: Config, file: Location) -> Config:
    """The server repeats its list over the layers."""
    import yaml

    try:
        values = yaml.safe_load(decode(file.read_bytes(), str(file)))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML. Correct it, or export the model again.") from error
    if not isinstance(values, dict):
        raise InputError(f"{file} must hold the options of trtllm-serve. Correct it, or export the model again.")
    sizes = Fields(values, str(file)).section("kv_cache_config").get("max_attention_window", list_of(count), ())

    def windowed(attention: Attention) -> Attention:
        size = next(repeated)
        return replace(attention, window=size if size < config.context else None)

    repeated = itertools.cycle(sizes or [config.context])
    return replace(config, layers=tuple(layer.map(Attention, windowed) for layer in config.layers))

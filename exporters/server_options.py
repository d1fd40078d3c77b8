"""serve.yaml: what trtllm-serve must be told about a model, since it reads that from no config and has no flag."""

from __future__ import annotations

import posixpath
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention

SERVER_FILE = "serve.yaml"
BATCH_TOKENS = 8192
"""The default of the builder and the server for the tokens of one step, which a prompt must fit."""


def windows(config: Config) -> list[int]:
    """The model's windows, as `repeating_windows` gives them."""
    attentions = (layer.find(Attention) for layer in config.layers)
    return repeating_windows([attention.window if attention else None for attention in attentions], config.context)


def repeating_windows(by_layer: Sequence[int | None], context: int) -> list[int]:
    """The shortest list of window sizes that, repeated, gives every layer's. It is empty if no layer has a window."""
    sizes = [min(window or context, context) for window in by_layer]
    if all(size == context for size in sizes):
        return []
    return next(sizes[:n] for n in range(1, len(sizes) + 1) if sizes[n:] == sizes[:-n])


def cache_options(sizes: Sequence[int], is_recurrent: bool = False) -> dict[str, Any]:
    """By default the server attends to the whole sequence, and reuses cache blocks, which a recurrent state forbids."""
    cache: dict[str, Any] = {}
    if sizes:
        cache["max_attention_window"] = list(sizes)
    if is_recurrent:
        cache["enable_block_reuse"] = False
    return {"kv_cache_config": cache} if cache else {}


def options_files(options: Mapping[str, Any]) -> dict[str, bytes]:
    """The file that holds the options, or none if there are none."""
    if not options:
        return {}
    import yaml

    return {SERVER_FILE: yaml.safe_dump(dict(options), default_flow_style=None).encode()}


def local_folder(path: str) -> tuple[str, list[str]]:
    """Consumers read only local folders: the one to give them for an export, and the commands that fetch that."""
    folder = path.rstrip("/")
    if path.startswith("s3://"):
        folder = f"./{posixpath.basename(folder)}"
        return folder, [shlex.join(["aws", "s3", "sync", path, folder])]
    return as_argument(folder), []


def as_argument(path: str) -> str:
    """A path that no program takes for a flag."""
    return f"./{path}" if path.startswith("-") else path

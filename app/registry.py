"""The readers and exporters: ours, then those that other packages add through entry points."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from ..common.errors import InputError, suggestion

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from ..exporters.base import AnyExporter
    from ..readers.base import Reader

TARGETS = ("trtllm", "opennmt", "yalm", "onnx", "hf", "gguf")
ADAPTER_TARGETS = ("trtllm-lora", "gguf-lora")
"""They write an adapter, so they give no verdict on a model."""
LAYOUTS = ("trtllm", "yalm", "gguf", "opennmt", "trainers", "hf", "mistral", "meta", "metaseq", "gpt1")
"""In the order of detection: a TensorRT-LLM folder has a config.json too, and Mistral's hold two layouts."""


def readers() -> Iterator[Reader]:
    """Each is imported only when those before it have not recognised the source."""
    for name in LAYOUTS:
        yield importlib.import_module(f"..readers.{name}", __package__).READER
    for entry in _added("weightcast.readers").values():
        yield _load(entry)


def targets() -> list[str]:
    return list(dict.fromkeys([*TARGETS, *_added("weightcast.exporters")]))


def exporter(target: str) -> AnyExporter:
    if target in (*TARGETS, *ADAPTER_TARGETS):
        found = importlib.import_module(f"..exporters.{target.replace('-', '_')}", __package__).EXPORTER
    elif entry := _added("weightcast.exporters").get(target):
        found = _load(entry)
    else:
        raise InputError(f"There is no target {target}. {suggestion(target, [*targets(), *ADAPTER_TARGETS])}")
    return cast("AnyExporter", found)


def _added(group: str) -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow to import, and not needed for our own

    return {entry.name: entry for entry in entry_points(group=group)}


def _load(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"The plug-in {entry.value} does not load: {error}. Repair or uninstall it.") from error

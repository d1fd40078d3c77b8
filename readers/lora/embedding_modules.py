"""The pooling and dense layers that sentence-transformers saves beside an adapter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...canonical.model import Model
from ...common.errors import InputError, UnsupportedError
from ...runtime_formats.text import read_json
from ...storage.layered import LayeredFolder
from ...storage.location import Location
from ..hf.model import read_again

_LIST = "modules.json"
_SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")


def with_embedding_modules(base: Model, saved: Location) -> Model:
    """If the folder `saved` lists such modules, the base as the embedding model that they make of it."""
    if _LIST not in saved.names():
        return base
    checkpoint = base.as_stored
    if checkpoint is None or base.folder is None:
        raise UnsupportedError(
            f"{saved} has sentence-transformers' {_LIST}, which makes an embedding model of its base. "
            "Give the base's Hugging Face folder as the source, and export to hf."
        )
    names = [_LIST, *(name for name in _SETTINGS if name in saved.names()), *_module_folders(saved)]
    folder = LayeredFolder(base.folder, saved, names)
    return read_again(replace(base, folder=folder), replace(checkpoint, reading=None))


def _module_folders(saved: Location) -> Iterator[str]:
    modules = read_json(saved / _LIST)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise InputError(f"{saved / _LIST} is no list of modules. Save the model again.")
    for module in modules:
        name = str(module.get("path") or "").partition("/")[0]
        has_files = not str(module.get("type")).endswith("Normalize")
        if name and has_files and name not in saved.names():
            raise InputError(f"{saved / _LIST} lists {name:.80}, which is not there. Download the whole adapter.")
        if name:
            yield name

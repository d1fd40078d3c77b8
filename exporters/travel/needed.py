"""The files of the source's folder that a consumer of the export needs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from ...canonical.checkpoint import Checkpoint
from ...canonical.model import ByNameModel, Model
from ...common.errors import InputError
from ...runtime_formats.manifest import FOLDER_MANIFEST
from ...runtime_formats.quantized import is_in_force
from ...runtime_formats.safetensors import read_safetensors
from ...storage.location import Location
from ...tensors.stored import Stored
from . import kinds
from .folder import files_below, visible_names
from .named import can_name_files, named_files

_WRITTEN_ANEW = ("config.json", FOLDER_MANIFEST)


def has_other_tokenizer(model: Model) -> bool:
    """Whether the model has a tokenizer that is not that of its Hugging Face folder's files."""
    return model.tokenizer is not None and (not model.checkpoint or model.tokenizer is not model.checkpoint.tokenizer)


def has_tokenizer(model: Model) -> bool:
    """Whether a folder gets one, which may be one that weightcast cannot read."""
    return bool(model.tokenizer or tokenizer_files(model))


def model_files(model: Model, config: Mapping[str, object]) -> list[str]:
    """The paths of what a Hugging Face folder with this `config` needs beside its weights."""
    folder, checkpoint = model.folder, model.checkpoint
    if folder is None or checkpoint is None:
        return tokenizer_files(model)

    def may_travel(path: str) -> bool:
        if path in _WRITTEN_ANEW or path in checkpoint.weight_files or kinds.is_other_copy(path):
            return False
        if kinds.declares_quantization(path):  # One that is left over would stop consumers.
            return isinstance(model, ByNameModel) or is_in_force(checkpoint.tensors, checkpoint.fields)
        return not (kinds.is_tokenizer_file(path) and has_other_tokenizer(model))

    names = [name for name in visible_names(folder) if may_travel(name) and not kinds.is_of_training(name)]
    loaded = [path for path in _loadable(folder, names) if kinds.is_loaded(path) and may_travel(path)]
    modules = [name for name in names if name.endswith(".safetensors") and _is_module(folder / name, checkpoint)]
    naming = {"config.json": json.dumps(config, default=str).encode(), **_naming(folder, loaded)}
    named = [path for path in named_files(folder, naming) if may_travel(path)]
    return [*loaded, *modules, *(path for path in named if not _is_copy(folder, path, checkpoint))]


def tokenizer_files(model: Model) -> list[str]:
    """The paths of the files of a tokenizer that weightcast cannot read, and so cannot write."""
    folder = model.folder
    if model.tokenizer or folder is None or not (model.checkpoint or "tokenizer_config.json" in folder.names()):
        return []
    own = [path for path in _loadable(folder, visible_names(folder)) if kinds.is_tokenizer_file(path)]
    named = named_files(folder, _naming(folder, own))
    return [*own, *(path for path in named if path not in _WRITTEN_ANEW and not kinds.is_other_copy(path))]


def _loadable(folder: Location, names: list[str]) -> Iterator[str]:
    """The files among `names`, and those of the folders that a consumer looks into."""
    samples = ("config.json", "generate.py", "default.jinja")
    for name in names:
        if (folder / name).is_file() or any(kinds.is_loaded(f"{name}/{sample}") for sample in samples):
            yield from files_below(folder, [name])


def _naming(folder: Location, paths: list[str]) -> dict[str, bytes]:
    return {path: (folder / path).read_bytes() for path in paths if can_name_files(path)}


def _is_module(file: Location, checkpoint: Checkpoint) -> bool:
    """Servers load every safetensors file of a folder. One with the model's own names would replace its tensors."""
    try:
        held = read_safetensors(file).tensors.keys()
    except InputError:
        return False
    names_in_files = (tensor.name for tensor in checkpoint.tensors.values() if isinstance(tensor, Stored))
    return held.isdisjoint(checkpoint.tensors) and held.isdisjoint(names_in_files)


def _is_copy(folder: Location, path: str, checkpoint: Checkpoint) -> bool:
    """Whether a file beside the weights is shown to hold them all again."""
    if "/" in path or not path.endswith(".safetensors"):
        return False
    return read_safetensors(folder / path).tensors.keys() >= checkpoint.tensors.keys()

"""Where a trainer puts its weights, its config and its steps, going by names alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...canonical.checkpoint import WEIGHT_SUFFIXES
from ...common.errors import InputError
from ...storage.location import Location

PLAIN = "plain"
"""Weights that need no joining. They are another reader's, unless --config is given."""
_WHOLE_MODEL = re.compile(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?")
_PLAIN_FILES = re.compile(rf"{_WHOLE_MODEL.pattern}|adapter_model\.(safetensors|bin)")
FORMS = {
    "dcp": re.compile(r"\.metadata|__\d+\.metadata|__\d+_\d+\.distcp"),
    "dcp-safetensors": re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors"),
    "rank-files": re.compile(r"(model_world_size_\d+_rank_|pytorch_model_fsdp_0_rank)\d+\.(pt|bin)"),
    "deepspeed": re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt|layer_\d+-.*model_states\.pt"),
    "megatron-ranks": re.compile(r"mp_rank_\d+(_\d+){0,2}"),
    "litgpt": re.compile(r"lit_model\.pth(\.\w+)?"),
    "full-state-dict": re.compile(r"pytorch_model_fsdp\.bin"),
    "torchtitan-pickle": re.compile(r"metadata\.pkl"),
}
"""The names that mark a folder as a container of each form."""

_INNER = ("pytorch_model_fsdp_0", "actor", "model", "dist_ckpt", "weights", "sharded")
"""Folders between a step and its container."""
_HUGGING_FACE = "huggingface"
STEPS_FOLDERS = ("checkpoint", "checkpoints")
STEP = re.compile(r"(?:checkpoint-|step[-_]|iter_|global_step_?|dist_epoch_|.*step=)(\d{1,18})(?:[-.].*)?")
DEEPSPEED_POINTER, MEGATRON_POINTER = "latest", "latest_checkpointed_iteration.txt"
_MOST_LEVELS = 4


class Container(NamedTuple):
    form: str
    place: Location
    """A folder; or a file, for the forms that are one."""

    @property
    def is_verls_model(self) -> bool:
        return self.form == PLAIN and self.place.name == _HUGGING_FACE


def find_container(source: Location, levels: int = _MOST_LEVELS) -> Container | None:
    """The container that `source` is, or that lies in the folders that a trainer puts inside a step."""
    if source.is_file():
        return _of_file(source)
    names = source.names()
    if "params.json" in names and "config.json" not in names:  # Meta's and Mistral's, whatever else lies there
        return None
    if any(map(_PLAIN_FILES.fullmatch, names)):
        return Container(PLAIN, source)
    if form := next((form for form, marker in FORMS.items() if any(map(marker.fullmatch, names))), None):
        return Container(form, source)
    if _HUGGING_FACE in names and any(map(_WHOLE_MODEL.fullmatch, (source / _HUGGING_FACE).names())):
        return Container(PLAIN, source / _HUGGING_FACE)  # verl's Megatron. A dist_ckpt may hold only the optimiser.
    inner = (find_container(source / name, levels - 1) for name in _INNER if levels and name in names)
    return next((found for found in inner if found and (found.form != PLAIN or found.is_verls_model)), None)


def whole_model_in(step: Location) -> Location:
    """The Hugging Face folder that verl saved inside a step, if those are its weights. Otherwise `step` itself."""
    found = None if step.is_file() else find_container(step)
    if not found or not found.is_verls_model or found.place is step:
        return step
    found.place.warnings = step.warnings
    return found.place


def _of_file(file: Location) -> Container | None:
    """One file stands for its whole checkpoint. Below stage 3, DeepSpeed's model file is also a checkpoint itself."""
    form = next((form for form, marker in FORMS.items() if marker.fullmatch(file.name)), None)
    if form == "litgpt":
        return Container(form, file)
    if form not in (None, "full-state-dict") and file.name != "mp_rank_00_model_states.pt":
        return Container(form, file.parent)
    return Container(PLAIN, file) if file.name.endswith(WEIGHT_SUFFIXES) else None


def homes(container: Container) -> Iterator[Location]:
    """The folders that may hold the checkpoint's config, tokenizer and adapter settings, from the nearest on."""
    folder = container.place.folder
    for _ in range(_MOST_LEVELS + 2):
        yield folder
        yield from (folder / name for name in (_HUGGING_FACE, "context", "tokenizer") if name in folder.names())
        if "context" in folder.names():  # NeMo's tokenizer
            yield from (folder / "context" / name for name in (folder / "context").names() if "tokenizer" in name)
        if not _is_part_of_its_parent(folder):
            return
        folder = folder.parent


def _is_part_of_its_parent(folder: Location) -> bool:
    with suppress(InputError):  # We may have no right to list it.
        has_pointer = DEEPSPEED_POINTER in folder.parent.names()
        return has_pointer or folder.name in (*_INNER, *STEPS_FOLDERS, "release") or bool(STEP.fullmatch(folder.name))
    return False


def weight_files(folder: Location) -> tuple[str, ...]:
    """The files of a folder that hold weights in some form, and so never travel beside an export's."""
    markers = (_PLAIN_FILES, re.compile(r".*_rank_?\d+.*|zero_to_\w+\.py"), *FORMS.values())
    return tuple(name for name in folder.names() if any(marker.fullmatch(name) for marker in markers))

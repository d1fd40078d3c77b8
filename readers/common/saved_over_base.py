"""Where a run or an adapter and its base both give an account of a model's text, the run's or the adapter's wins."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...canonical.generation import Generation
from ...canonical.model import Model
from ...canonical.tokenizer import Settings, Tokenizer
from ...common.errors import InputError
from ...runtime_formats.text import json_bytes, read_fields
from ...storage.edited import EditedFolder
from ...storage.layered import LayeredFolder
from ...storage.location import Location
from ..tokenizers import find_tokenizer
from ..tokenizers.sidecars import Sidecars
from .generation import read_generation

_GENERATION = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY = re.compile(r"(tokenizer|vocab|tekken)\.json|(vocab|merges)\.txt|(tokenizer|spiece|tiktoken)\.model.*")
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates(/.*)?")
_TOKEN_SETTINGS = re.compile(r"(tokenizer_config|special_tokens_map|added_tokens)\.json")
_PROCESSOR = re.compile(r"\w*processor_config\.json")
_WHOLE_PROCESSOR = "processor_config.json"
_PROCESSOR_PARTS = {
    **dict.fromkeys(("image_processor", "feature_extractor", "audio_processor"), "preprocessor_config.json"),
    "video_processor": "video_preprocessor_config.json",
}


def laid_over(model: Model, saved: Location) -> Model:
    """The model with the tokenizer, templates, processor files and generation settings that the folder `saved` has."""
    changed = files_over(model, saved)
    generation = _generation_over(model.generation, saved)
    if changed.tokenizer and changed.tokenizer is not model.tokenizer:
        generation = with_tokens_of(changed.tokenizer, generation)
    return replace(changed, generation=generation)


def files_over(model: Model, saved: Location) -> Model:
    """As `laid_over`, but for the generation settings."""
    names = [name for name in saved.names() if _PROCESSOR.fullmatch(name)]
    tokenizer, checkpoint = _tokenizer_over(model.tokenizer, saved), model.checkpoint
    if model.folder and _has_whole_tokenizer(saved):
        names += filter(_is_of_a_tokenizer, [*saved.names(), *model.folder.names()])
        checkpoint = checkpoint and replace(checkpoint, tokenizer=tokenizer)
    folder = model.folder
    if folder and names:
        folder = _with_processor_parts(LayeredFolder(folder, saved, names), saved)
    return replace(model, tokenizer=tokenizer, checkpoint=checkpoint, folder=folder)


def _with_processor_parts(folder: Location, saved: Location) -> Location:
    """A processor's part has a file of its own, or a section of processor_config.json. Releases of transformers
    differ in which they prefer, so the base's goes wherever `saved` has the other."""
    if _WHOLE_PROCESSOR not in folder.names():
        return folder
    values = read_fields(folder / _WHOLE_PROCESSOR).values
    twice = {key: name for key, name in _PROCESSOR_PARTS.items() if key in values and name in folder.names()}
    if _WHOLE_PROCESSOR in saved.names():
        return LayeredFolder(folder, saved, twice.values())
    kept = {key: value for key, value in values.items() if twice.get(key) not in saved.names()}
    return folder if kept == values else EditedFolder(folder, {_WHOLE_PROCESSOR: json_bytes(kept)})


def is_text_file(name: str) -> bool:
    """Whether `laid_over` takes a file or folder of this name."""
    return name == _GENERATION or _is_of_a_tokenizer(name) or _PROCESSOR.fullmatch(name) is not None


def with_tokens_of(tokenizer: Tokenizer, generation: Generation) -> Generation:
    """The tokenizer's start, end and padding tokens come first."""
    with suppress(InputError):  # A damaged tokenizer is reported where it is needed, and may yet be replaced.
        ends = () if tokenizer.eos_id is None else (tokenizer.eos_id,)
        stop_ids = tuple(dict.fromkeys((*ends, *generation.stop_ids)))
        return _over(Generation(tokenizer.bos_id, stop_ids, tokenizer.pad_id), generation)
    return generation


def _generation_over(base: Generation, saved: Location) -> Generation:
    if _GENERATION not in saved.names():
        return base
    file = read_fields(saved / _GENERATION)
    return _over(read_generation([file], file), base)


def _over(new: Generation, old: Generation) -> Generation:
    return Generation(
        old.bos_id if new.bos_id is None else new.bos_id,
        new.stop_ids or old.stop_ids,
        old.pad_id if new.pad_id is None else new.pad_id,
        new.settings or old.settings,
    )


def _is_of_a_tokenizer(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_VOCABULARY, _TOKEN_SETTINGS, _TEMPLATE))


def _has_whole_tokenizer(folder: Location) -> bool:
    return _TOKENIZER_CONFIG in folder.names() and any(map(_VOCABULARY.fullmatch, folder.names()))


def _tokenizer_over(base: Tokenizer | None, saved: Location) -> Tokenizer | None:
    """A whole tokenizer replaces the base's. A vocabulary, settings or a template replace only their own part."""
    if not any(map(_is_of_a_tokenizer, saved.names())):
        return base
    own = find_tokenizer(saved)
    if base is None or _has_whole_tokenizer(saved):
        return own
    vocabulary, sidecars = own or base, Sidecars(saved)

    def settings() -> Settings:
        return _settings_over(base.settings, sidecars.settings())

    def files() -> dict[str, bytes]:
        kept = {name: data for name, data in base.files().items() if not (own and _VOCABULARY.fullmatch(name))}
        return _files_over(kept, own.originals() if own else sidecars.files(), sidecars)

    return Tokenizer(lambda: vocabulary.kind, vocabulary.origin, vocabulary.spec, settings, files)


def _settings_over(base: Settings, own: Settings) -> Settings:
    stated = {field.name: getattr(own, field.name) for field in dataclasses.fields(own)}
    merged: dict[str, Any] = {}
    for name, value in stated.items():
        if isinstance(value, Mapping):
            merged[name] = {**getattr(base, name), **value}
        elif isinstance(value, list | tuple):
            merged[name] = [*value, *(each for each in getattr(base, name) if each not in value)]
        elif value is not None:
            merged[name] = value
    return replace(base, **merged)


def _files_over(base: Mapping[str, bytes], own: Mapping[str, bytes], sidecars: Sidecars) -> dict[str, bytes]:
    """A default template can stand in three files, and none of the base's may stay to beat a new one."""
    files, config = dict(base), json.loads(base.get(_TOKENIZER_CONFIG, "{}"))
    if template := sidecars.settings().chat_template:
        files.pop("chat_template.json", None)
        files.pop("chat_template.jinja", None)
        named = config.get("chat_template")
        others = [each for each in named if each["name"] != "default"] if isinstance(named, list) else []
        config["chat_template"] = [{"name": "default", "template": template}, *others] if others else template
    if sidecars.settings().added:
        files.pop("tokenizer.json", None)  # It is written anew, with the added tokens in it.
    if "special_tokens_map.json" in own:
        config |= sidecars.fields("special_tokens_map.json").values
    elif _TOKENIZER_CONFIG in own:
        files.pop("special_tokens_map.json", None)
    return {**files, **own, _TOKENIZER_CONFIG: json_bytes({**config, **sidecars.config.values})}

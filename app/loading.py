"""`load`: find a source's layout, read it, and apply the user's adapter and tokenizer."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..canonical.model import ByNameModel, DecoderModel, Model, Origin
from ..canonical.tokenizer import Tokenizer
from ..common.errors import InputError, listing
from ..common.fields import Fields
from ..readers.base import Reader
from ..readers.lora import adapter_as_source, adapter_beside, is_adapter
from ..readers.trainers.folders import find_container
from ..storage.location import Location, refuse_failed_download
from ..storage.resolve import locate
from . import registry, runs

PathLike = str | os.PathLike[str]
Adapters = PathLike | Sequence[PathLike] | None
MOST_SUBFOLDERS = 64
"""How many folders are looked into when the source is one level above a model."""


def load(
    source: Any,
    *,
    tokenizer: Any = None,
    lora: Adapters = None,
    overrides: Mapping[str, Any] | None = None,
    config: Any = None,
    stream: bool = False,
) -> Model:
    """Open a checkpoint of any layout as a lazy model. No weights are read.

    Args:
        source: A folder, a file, a hub id or a URL; a transformers module; or a state dict.
        tokenizer: A tokenizer file, folder or object to use in place of the source's.
        lora: A PEFT adapter to merge, or a list of them to merge in that order.
        overrides: Config values to supply or replace, by their keys in a Hugging Face config.json.
        config: The config of a state dict or a trainer's checkpoint: an object, a file, a folder or a hub id.
        stream: Read a hub model by ranges instead of downloading it.
    """
    overrides = dict(overrides or {})
    adapters = [runs.step_of(locate(each, stream), layout_of) for each in _listed(lora)]
    inputs = {f"lora {number}": place for number, place in enumerate(adapters, 1)}
    if isinstance(source, Location | str | os.PathLike):
        inputs["source"] = runs.step_of(source if isinstance(source, Location) else locate(source, stream), layout_of)
        if isinstance(config := runs.located_config(config), Location):
            inputs["config"] = config
        model = _read(inputs["source"], overrides, adapters, config)
    else:
        from ..readers.memory import read_memory

        model = read_memory(source, config, overrides)
    for adapter in adapters:
        model = runs.with_adapter(model, adapter)
    if isinstance(tokenizer, str | os.PathLike):
        inputs["tokenizer"] = locate(tokenizer, stream)
    if tokenizer is not None:
        model = _with_tokenizer(model, read_tokenizer(inputs.get("tokenizer", tokenizer)))
    elif isinstance(model, DecoderModel) and model.tokenizer and not model.generation.stop_ids:
        model = _with_tokenizer(model, model.tokenizer)
    addresses = {role: location.address for role, location in inputs.items() if " " not in role}
    files = {role: location.opened for role, location in inputs.items()}
    given = {"source": source, "tokenizer": tokenizer, "config": config}
    in_memory = any(value is not None and role not in inputs for role, value in given.items())
    doubts = (warning for location in inputs.values() for warning in location.warnings)
    model = replace(model, warnings=(*doubts, *model.warnings))
    loras = tuple(adapter.address for adapter in adapters)
    origin = Origin(**addresses, loras=loras, overrides=overrides, files=files, in_memory=in_memory)
    if isinstance(model, ByNameModel):
        from ..readers.hf.within import decoder_within

        model = replace(model, opener=decoder_within)
    return replace(model, origin=origin)


def as_model(
    source: Any, tokenizer: Any, lora: Adapters, overrides: Mapping[str, Any] | None, config: Any, stream: bool = False
) -> Model:
    """For the functions that take a model from `load` as well as all that `load` does."""
    if not isinstance(source, Model):
        return load(source, tokenizer=tokenizer, lora=lora, overrides=overrides, config=config, stream=stream)
    if tokenizer is not None or _listed(lora) or overrides or config is not None:
        raise InputError("This model is already loaded: give tokenizer=, lora=, overrides= and config= to load().")
    return source


def layout_of(location: Location) -> str | None:
    """The name of the reader that recognises exactly this file or folder."""
    reader = _reader_of(location)
    return reader.name if reader else None


def _listed(lora: Adapters) -> list[PathLike]:
    given: list[Any] = list(lora) if isinstance(lora, list | tuple) else [] if lora is None else [lora]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        raise InputError(f"lora= takes the path or hub id of an adapter, or a list of them, not {lora!r:.80}.")
    return given


def _read(
    location: Location, overrides: Mapping[str, Any], adapters: Sequence[Location], config: Location | Fields | None
) -> Model:
    if config is not None and find_container(location):
        return runs.read_run(location, layout_of(location), overrides, config, adapters)
    place, reader = _find(location)
    if config is not None or reader.name == "trainers":
        return runs.read_run(place, reader.name, overrides, config, adapters)
    stands_alone = reader.name == "gguf" or (place.is_file() and reader.name != "hf")
    warnings = () if stands_alone else adapter_beside(place, adapters)
    model = reader.read(place, overrides)
    return replace(model, folder=model.folder or place.folder, warnings=(*model.warnings, *warnings))


def _find(location: Location) -> tuple[Location, Reader]:
    if reader := _reader_of(location):
        return location, reader
    if is_adapter(location):
        raise adapter_as_source(location)
    if location.is_file():
        refuse_failed_download(location.open().read(0, 64), str(location))
        nearby = [location.parent] if location.name.endswith(".json") else []
    else:
        nearby = _cache_snapshot(location) or _subfolders(location)
    found = [(place, reader) for place in nearby if (reader := _reader_of(place))]
    if len(found) > 1:
        raise InputError(f"{location} holds several models: {listing(place.name for place, _ in found)}. Name one.")
    if not found:
        from ..readers.common.unreadable import refuse_foreign

        refuse_foreign(location)
        raise _unrecognised(location)
    return found[0]


def _reader_of(location: Location) -> Reader | None:
    return next((reader for reader in registry.readers() if reader.detect(location)), None)


def _cache_snapshot(folder: Location) -> list[Location]:
    """The checked-out revision of a `models--ORG--NAME` folder of the hub cache."""
    if "snapshots" not in folder.names():
        return []
    main = folder / "refs" / "main"
    if main.is_file():
        return [folder / "snapshots" / main.read_bytes().decode(errors="replace").strip()]
    return _subfolders(folder / "snapshots")


def _subfolders(folder: Location) -> list[Location]:
    children = (folder / name for name in folder.names()[: 16 * MOST_SUBFOLDERS] if not name.startswith("."))
    return [child for child in children if child.is_dir()][:MOST_SUBFOLDERS]


def _unrecognised(location: Location) -> InputError:
    if not location.is_file() and not location.is_dir():
        return InputError(f"{location} does not exist.")
    holds = f" It holds {listing(location.names()) or 'nothing'}." if location.is_dir() else ""
    return InputError(
        f"{location} is not a checkpoint in a layout that weightcast reads ({', '.join(registry.LAYOUTS)}).{holds} "
        "Give the folder that has the weights and their config.json or params.json."
    )


def read_tokenizer(given: Any) -> Tokenizer:
    from ..readers.tokenizers import find_tokenizer, from_object

    if isinstance(given, str | os.PathLike):
        given = locate(given)
    if not isinstance(given, Location):
        return from_object(given)
    if found := find_tokenizer(given):
        return found
    raise InputError(
        f"--tokenizer {given} holds no tokenizer. Give a tokenizer.json, a tokenizer.model or their folder."
    )


def _with_tokenizer(model: Model, tokenizer: Tokenizer) -> Model:
    """The tokenizer's own start and end tokens come before those of the config."""
    old = model.generation
    stop_ids = tuple(dict.fromkeys(id for id in (tokenizer.eos_id, *old.stop_ids) if id is not None))
    bos_id = old.bos_id if tokenizer.bos_id is None else tokenizer.bos_id
    return replace(model, tokenizer=tokenizer, generation=replace(old, bos_id=bos_id, stop_ids=stop_ids))

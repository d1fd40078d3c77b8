"""Which config a trainer's weights are read with, and what the checkpoint itself says against it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...canonical.config import Config
from ...canonical.difference import compare
from ...canonical.parts.norm import Norm
from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...common.fields import Fields
from ...families import family_expressing, family_for
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.dtypes import BF16, F16, DType
from .settings import Settings

NAME = "config.json"
_ROUNDING = 1e-6


class Described(NamedTuple):
    fields: Fields
    folder: Location | None = None
    """That of the model whose config this is, with its tokenizer and perhaps its weights."""


def given_config(config: Location | Fields) -> Described:
    """--config. A file stands for itself alone: whatever lies beside it need not be a model's."""
    if isinstance(config, Fields):
        return Described(config)
    if config.name.endswith((".yaml", ".yml", ".toml")):
        raise InputError(
            f"--config {config} looks like a trainer's own settings. Give the {NAME}, the folder or the hub id of the "
            "Hugging Face model that the run began with."
        )
    if config.is_file():
        return Described(read_fields(config))
    if NAME not in config.names():
        raise InputError(f"--config {config} has no {NAME}. Give a Hugging Face model's folder, its id, or that file.")
    return Described(read_fields(config / NAME), config)


def held_config(homes: Sequence[Location]) -> Described | None:
    folder = next((folder for folder in homes if NAME in folder.names()), None)
    return Described(read_fields(folder / NAME), folder) if folder else None


def own_config(settings: Settings | None, held: Described | None, where: str) -> Described:
    """Without --config. The trainer's settings are what it ran with, so a config.json counts only if they agree."""
    if settings and settings.config:
        if held and _config_of(held.fields) and not _differences(settings.config, _config_of(held.fields)):
            return held
        return Described(Fields(family_expressing(settings.config)[1], f"The config made from {settings.origin}"))
    if held:
        return held
    cause = f"{settings.origin} {settings.doubt}" if settings else "it holds no config"
    raise InputError(
        f"Nothing says which model {where} is: {cause}, and shapes cannot show the head count, the rope or the norm's "
        "epsilon. Add --config with the config.json, the folder or the hub id of the model that it was trained from."
    )


def contradictions(given: Fields, settings: Settings | None, held: Described | None) -> Iterator[str]:
    """Warnings about where the checkpoint says otherwise than --config."""
    if settings and settings.config:
        origin, own = settings.origin, settings.config
    elif held and (config := _config_of(held.fields)):
        origin, own = held.fields.origin, config
    else:
        return
    if found := _differences(own, _config_of(given)):
        yield Coded(
            "config-contradicted",
            f"--config is used, but {origin} says otherwise: {listing(found)}. Leave it out to use the run's own.",
        )


def declared_dtype(fields: Fields) -> DType | None:
    """Only 16 bits count, since they are what an fp32 master copy can stand for."""
    sections = (fields.values, fields.section("text_config").values)
    stated = next((values[key] for values in sections for key in ("dtype", "torch_dtype") if values.get(key)), None)
    return {"bfloat16": BF16, "float16": F16}.get(str(stated).removeprefix("torch."))


def _config_of(fields: Fields) -> Config | None:
    with suppress(InputError):
        fresh = Fields(fields.values, fields.origin)
        return family_for(fresh).read_config(fresh)
    return None


def _differences(own: Config, other: Config | None) -> list[str]:
    """Padding, the length of training's sequences, tying and the spelling of gains are all settled elsewhere."""
    if other is None:
        return []
    aligned = replace(own, context=other.context).with_embedding(vocab_size=other.vocab_size)
    found = compare(aligned.with_head(tied=other.head.tied).in_effect(), other.in_effect(), _ROUNDING)
    shown = (
        f"{len(each.ours)} {each.path}, not {len(each.theirs)}"
        if isinstance(each.ours, tuple)
        else f"{each.path} is {each.ours}, not {each.theirs}"
        for each in found
        if each.path != f"{Norm.GROUP}.offset"
    )
    return list(dict.fromkeys(shown))

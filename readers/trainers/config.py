"""Which config a trainer's weights are read with. What the run saved beats --config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ...canonical.checkpoint import text_section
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
from .saved import Settings

NAME = "config.json"
_ROUNDING = 1e-6
_BOOKKEEPING = ("transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype", "architectures")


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
    """The nearest config of a model. Training scripts keep their own settings under the same name."""
    found = (Described(read_fields(folder / NAME), folder) for folder in homes if NAME in folder.names())
    return next((each for each in found if each.fields.values.keys() & {"model_type", "architectures"}), None)


def chosen_config(
    settings: Settings | None, held: Described | None, given: Described | None, where: str
) -> tuple[Fields, list[str]]:
    """The trainer's settings beat the run's config.json, which beats --config. A warning says where that mattered."""
    stated = held or given
    if settings and settings.config:
        fields = _as_trained(settings.config, settings.origin, stated.fields if stated else None)
    elif stated:
        fields = stated.fields
    else:
        cause = f"{settings.origin} {settings.doubt}" if settings else "it holds no config"
        raise InputError(
            f"Nothing says which model {where} is: {cause}, and shapes cannot show the head count, the rope or the "
            "norm's epsilon. Add --config with the config.json, the folder or the hub id of the model that it was "
            "trained from."
        )
    if not given:
        return fields, []
    if not fields.values.get("architectures") and fields.values.get("model_type") == given.fields.raw("model_type"):
        fields = with_values(fields, {"architectures": given.fields.values.get("architectures")})
    if not (found := differences(fields, given.fields)):
        return fields, []
    message = (
        f"The run's own settings are used where --config differs from them: {listing(found)}. "
        "To change one, add --set KEY=VALUE."
    )
    return fields, [Coded("config-from-run", message)]


def with_values(fields: Fields, changes: Mapping[str, Any]) -> Fields:
    """None removes a key."""
    values = {key: value for key, value in {**fields.values, **changes}.items() if changes.get(key, True) is not None}
    return Fields(values, fields.origin)


def layer_count(config: Mapping[str, Any]) -> int | None:
    keys = ("decoder_layers", "num_layers", "num_hidden_layers", "n_layer", "n_layers")
    return next((value for value in map(text_section(config).get, keys) if type(value) is int), None)


def declared_dtype(fields: Fields) -> DType | None:
    """Only 16 bits count, since they are what an fp32 master copy can stand for."""
    sections = (fields.values, fields.section("text_config").values)
    stated = next((values[key] for values in sections for key in ("dtype", "torch_dtype") if values.get(key)), None)
    return {"bfloat16": BF16, "float16": F16}.get(str(stated).removeprefix("torch."))


def differences(own: Fields, other: Fields) -> list[str]:
    """By what they compute, if a family reads both. Otherwise by the keys that both state."""
    ours, theirs = _config_of(own), _config_of(other)
    if ours and theirs:
        return _computed_differences(ours, theirs)
    return list(_stated_differences(own.values, other.values))


def _as_trained(trained: Config, origin: str, stated: Fields | None) -> Fields:
    """`stated` with the trainer's settings in place of its own. The trainer's vocabulary and context say less."""
    origin = f"The config made from {origin}"
    reading = Fields(stated.values if stated else {}, origin)
    try:
        family = family_for(reading)
        config = family.read_config(reading)
    except InputError:
        return Fields(family_expressing(trained)[1], origin)
    if stated and trained.head.tied == config.head.tied and not _computed_differences(trained, config):
        return stated
    trained = replace(trained, context=config.context).with_embedding(vocab_size=config.vocab_size)
    unread = {key: value for key, value in reading.values.items() if key not in reading.asked}
    return Fields(unread | family_expressing(trained, family.model_type)[1], origin)


def _config_of(fields: Fields) -> Config | None:
    with suppress(InputError):
        fresh = Fields(fields.values, fields.origin)
        return family_for(fresh).read_config(fresh)
    return None


def _computed_differences(own: Config, other: Config) -> list[str]:
    """Padding, the length of training's sequences, tying and the spelling of gains are all settled elsewhere."""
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


def _stated_differences(own: Mapping[str, Any], other: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in own.items():
        if key not in other or key in (*_BOOKKEEPING, "vocab_size") or key.endswith("_token_id"):
            continue
        if isinstance(value, Mapping) and isinstance(other[key], Mapping):
            yield from _stated_differences(value, other[key], f"{prefix}{key}.")
        elif value != other[key]:
            yield f"{prefix}{key} is {value!s:.60}, not {other[key]!s:.60}"

"""Hugging Face folders: a config.json beside safetensors or torch files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.model import Model
from ...common.errors import InputError
from ...common.fields import Fields, integer
from ...families import Family, family_for
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..base import Overrides, Reader, overridden
from ..common.generation import read_generation
from ..quantized import dequantized
from ..tokenizers import find_tokenizer
from .generation import generation_file, with_main_stop_first
from .quantized import assemble_dequantized
from .weights import ENTRIES, SUFFIXES, entry_file, read_weights


def detect(source: Location) -> bool:
    """Mistral's and Meta's repositories have a config.json beside their native files, which other readers take."""
    names = source.folder.names()
    if source.is_file():
        ours = source.name.endswith(SUFFIXES) and not source.name.startswith(("consolidated", "adapter_model"))
        return source.name in ENTRIES or ("config.json" in names and (ours or source.name == "config.json"))
    has_weights = any(name in names for name in ENTRIES)
    return has_weights or ("config.json" in names and not {"params.json", "adapter_config.json"} & set(names))


def read(source: Location, overrides: Overrides) -> Model:
    folder = source.folder
    if "config.json" not in folder.names():
        raise InputError(
            f"{folder} has weights but no config.json. Copy there the one of the model that they came from."
        )

    def weights(config: Fields) -> dict[str, Tensor]:
        return read_weights(entry_file(source, config))

    config = read_fields(folder / "config.json")
    model = read_model(config, generation_file(folder), overrides, weights, str(source), folder)
    tokenizer = find_tokenizer(folder)
    return replace(model, tokenizer=tokenizer, generation=with_main_stop_first(model.generation, tokenizer))


def read_model(
    config: Fields,
    generation: Fields | None,
    overrides: Overrides,
    weights: Callable[[Fields], dict[str, Tensor]],
    where: str,
    folder: Location | None = None,
) -> Model:
    """The model of a config and raw tensors, which are only asked for once the config is found sound."""
    with overridden(config, overrides) as fields:
        family = family_for(fields)
        canonical = family.read_config(fields)
        stated = [fields, fields.section("text_config")]
        if generation:  # Generation obeys that file, but --set beats both.
            kept = {key: value for key, value in generation.values.items() if key not in overrides}
            stated.insert(0, Fields(kept, generation.origin))
        ids = read_generation(stated, generation)
        found = dequantized(weights(fields), fields, folder, where)
    model = assemble_dequantized(family, canonical, found, where)
    return replace(model, generation=ids, warnings=(*model.warnings, *_doubts(fields, family, canonical)))


def _doubts(fields: Fields, family: Family, config: Config) -> Iterator[str]:
    """Signs that the model was meant for other code than transformers' class, whose reading we follow."""
    if (code := fields.section("auto_map").raw("AutoModelForCausalLM")) and not family.ships_code:
        yield (
            f"{fields.origin} names code of its own ({code}). It is not run, so this is read as {family.architecture}."
        )
    if family.model_type == "llama" and fields.get("sliding_window", integer, config.context) < config.context:
        yield (
            f"{fields.origin} gives a sliding_window, which {family.architecture} does not have, so it is not used. "
            "If the model was trained with it, add --set model_type=mistral."
        )


READER = Reader("hf", detect, read)

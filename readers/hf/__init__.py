"""Hugging Face folders: a config.json beside safetensors or torch files."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...canonical.fields import Fields
from ...canonical.model import Model
from ...canonical.tensor import Tensor
from ...families import family_for
from ...runtime_formats.storage.location import Location
from ...runtime_formats.text import read_fields
from ..base import Overrides, Reader, overridden
from ..tokenizers import find_tokenizer
from .generation import read_generation
from .quantized import dequantized
from .tensors import assemble
from .weights import ENTRIES, SUFFIXES, entry_file, read_weights


def detect(source: Location) -> bool:
    """Mistral's and Meta's repositories have a config.json beside their native files, which other readers take."""
    names = source.folder.names()
    if source.is_file():
        ours = source.name.endswith(SUFFIXES) and not source.name.startswith(("consolidated", "adapter_model"))
        return "config.json" in names and (ours or source.name == "config.json")
    has_weights = any(name in names for name in ENTRIES)
    return has_weights or ("config.json" in names and "params.json" not in names)


def read(source: Location, overrides: Overrides) -> Model:
    folder = source.folder
    file = folder / "generation_config.json"
    generation = read_fields(file) if file.is_file() else None

    def weights(config: Fields) -> dict[str, Tensor]:
        return dequantized(read_weights(entry_file(source, config)), config, folder)

    model = read_model(read_fields(folder / "config.json"), generation, overrides, weights, str(source))
    return replace(model, tokenizer=find_tokenizer(folder))


def read_model(
    config: Fields,
    generation: Fields | None,
    overrides: Overrides,
    weights: Callable[[Fields], dict[str, Tensor]],
    where: str,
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
        raw = weights(fields)
    return replace(assemble(family, canonical, raw, where), generation=ids)


READER = Reader("hf", detect, read)

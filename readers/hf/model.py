"""From a config and tensors under Hugging Face's names to a model: modelled if it can be, and else by name."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from ...canonical.checkpoint import Checkpoint
from ...canonical.generation import Generation
from ...canonical.model import ByNameModel, DecoderModel, Model
from ...canonical.tokenizer import Tokenizer
from ...common.coded import Coded
from ...common.errors import InputError, UnsupportedError, listing, suggestion
from ...common.fields import Fields, text
from ...families import family_for, family_named
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..base import Overrides, overridden
from ..common.assemble import HeadlessError, OtherTensorsError
from ..common.generation import read_generation
from ..common.wrapped_names import unwrap
from ..tokenizers import find_tokenizer
from .bounds import with_bounds_unchecked
from .classes import other_class
from .misplaced import in_their_places
from .modelled import has_own_code, is_known_in_full, read_modelled
from .tasks import is_bare
from .wrappers import wrapped_family


def read_model(
    config: Fields,
    generation: Fields | None,
    overrides: Overrides,
    weights: Callable[[Fields], Mapping[str, Tensor]],
    where: str,
    folder: Location | None = None,
    is_published: bool = False,
) -> Model:
    """The model of a config.json and a generation_config.json, at either depth.

    `weights` gives the lazy tensors as they are stored. `folder` is where the tokenizer lies, and all that travels.
    `is_published` says that the names are those of a saved folder, and not those of a module in memory.
    """
    with overridden(config, overrides) as fields:
        tensors, warnings = unwrap(with_bounds_unchecked(weights(fields)), where)
        tensors, fields, left_out = in_their_places(_without_common_prefix(tensors, fields), fields, where)
        warnings += left_out
        try:
            model = read_checkpoint(Checkpoint(fields.values, tensors, where), fields, folder)
        except InputError as error:
            raise _misspelt(overrides, fields) or error from None
        ids = _generation(model, fields, generation, overrides)
        if not (model.checkpoint and model.checkpoint.reading and model.checkpoint.reading.is_respelled):
            warnings += _take_as_given(overrides, config, fields, model)
    tokenizer = find_tokenizer(folder) if folder else None
    ids = _with_main_stop_first(ids, tokenizer)
    assert model.checkpoint
    checkpoint = replace(model.checkpoint, tokenizer=tokenizer, generation=ids)
    if not is_published and checkpoint.reading and _needs_published_names(model, checkpoint):
        checkpoint = replace(checkpoint, reading=replace(checkpoint.reading, is_respelled=True))
    warnings = [*model.warnings, *warnings]
    return replace(
        model, checkpoint=checkpoint, folder=folder, tokenizer=tokenizer, generation=ids, warnings=tuple(warnings)
    )


def read_again(model: Model, changed: Checkpoint) -> Model:
    """`model` with another checkpoint, such as one that an adapter was merged into."""
    reading = model.checkpoint.reading if model.checkpoint else None
    kept = [warning for warning in model.warnings if not reading or warning not in reading.losses]
    read = read_checkpoint(changed, changed.fields, model.folder)
    told = {warning.code for warning in kept if isinstance(warning, Coded)}
    news = [warning for warning in read.warnings if not isinstance(warning, Coded) or warning.code not in told]
    return replace(
        read,
        layout=model.layout,
        folder=model.folder,
        origin=model.origin,
        tokenizer=model.tokenizer,
        generation=model.generation,
        warnings=tuple(dict.fromkeys([*kept, *news])),
        checks=(*model.checks, *read.checks),
        source_dtype=model.dtype,
        trained_dtype=model.trained_dtype,
    )


def read_checkpoint(checkpoint: Checkpoint, fields: Fields, folder: Location | None) -> Model:
    """Return its model, by name if no family reads it. A checkpoint that contradicts its config is refused."""
    try:
        return read_modelled(checkpoint, fields, folder)
    except InputError as fault:
        error = _with_its_cause(fault, fields)
        if not _may_be_sound(error, fields):
            raise
        if not checkpoint.tensors:
            raise InputError(f"{checkpoint.where} holds no tensors. Fetch the whole checkpoint.") from None
        doubts = [Coded("other-tensors", error.finding)] if isinstance(error, OtherTensorsError) else []
        return replace(ByNameModel.of(checkpoint, str(error)), warnings=tuple(doubts))


def _without_common_prefix(tensors: dict[str, Tensor], fields: Fields) -> dict[str, Tensor]:
    """Whatever holds a whole model of a known family, such as `policy.` or `llm.`, is no part of its names."""
    family = family_named(fields.get("model_type", text, None))
    if family is None or has_own_code(fields) or "text_config" in fields.values:
        return tensors
    bases = {naming.base for naming in family.namings if naming.base}
    first = next(iter(tensors), "")
    starts = (first[: dot.end()] for dot in re.finditer(r"\.", first))
    prefixes = [each for each in starts if all(name.startswith(each) for name in tensors)]
    holders = [each for each in prefixes if any(name.startswith(each + base) for base in bases for name in tensors)]
    if not holders or any(base.startswith(holders[0]) and base != holders[0] for base in bases):
        return tensors
    return {name.removeprefix(holders[0]): tensor for name, tensor in tensors.items()}


def _needs_published_names(model: Model, checkpoint: Checkpoint) -> bool:
    """transformers 5 holds experts stacked, which other consumers cannot load. Their family can write them apart."""
    family, reading = family_named(model.family), checkpoint.reading
    if not family or not reading or reading.is_respelled or reading.left_out or "auto_map" in checkpoint.config:
        return False
    return not checkpoint.is_wrapper and not family.namings[0].slots(reading.config).keys() <= checkpoint.tensors.keys()


def _with_its_cause(error: InputError, fields: Fields) -> InputError:
    """What a family cannot read is no fault in a wrapper around it, nor in a model of another class."""
    if isinstance(error, UnsupportedError) and (wrapped := wrapped_family(fields)):
        return UnsupportedError(
            f"{fields.origin} describes a model with vision, of which weightcast models only the language model "
            f"({wrapped[1].model_type}). To export that alone, to any target that takes it, add --modalities text."
        )
    if isinstance(error, OtherTensorsError) and error.extra and (other := other_class(fields)):
        return UnsupportedError(f"{fields.origin} describes {other}, with tensors of its own: {listing(error.extra)}.")
    return error


def _may_be_sound(error: InputError, fields: Fields) -> bool:
    """Whether the fault may be in what we know, and not in the checkpoint."""
    if isinstance(error, UnsupportedError) or has_own_code(fields):
        return True
    if isinstance(error, HeadlessError) and is_bare(fields):
        return True
    if isinstance(error, OtherTensorsError):
        return error.is_another_module or (bool(error.extra) and not is_known_in_full(fields))
    return bool(fields.values.get("quantization_config")) and not is_known_in_full(fields)


def _misspelt(overrides: Overrides, fields: Fields) -> InputError | None:
    """A --set that was meant to mend what is wrong with the tensors, but that the family does not read."""
    try:
        family_for(fields).read_config(fields)
    except InputError:
        return None
    for key in overrides:
        if key not in fields.asked and not key.endswith("_token_id") and not key.startswith("quantization_config"):
            return InputError(f"--set {key} has no effect on this model. {suggestion(key, fields.asked)}")
    return None


def _generation(model: Model, fields: Fields, file: Fields | None, overrides: Overrides) -> Generation:
    def read() -> Generation:
        stated = [fields, fields.section("text_config")]
        if file:  # Generation obeys that file, but --set beats both.
            stated.insert(0, Fields({k: v for k, v in file.values.items() if k not in overrides}, file.origin))
        return read_generation(stated, file)

    if isinstance(model, DecoderModel):
        return read()
    with suppress(InputError):  # Its files travel as they are, and may mean something else by these keys.
        return read()
    return Generation()


def _take_as_given(overrides: Overrides, stored: Fields, fields: Fields, model: Model) -> list[str]:
    """Every key of such a config is written, so each --set has an effect. One that adds a key may be a typing error."""
    known = _dotted_keys(stored.values)
    new = [key for key in overrides if key not in known and key not in fields.asked]
    family = family_named(model.family) if isinstance(model, DecoderModel) else None
    synonyms = family.synonyms if family else {}
    overruled = {usual for key, usual in synonyms.items() if fields.values.get(key) is not None}
    fields.asked.update(key for key in overrides.keys() - overruled if key in known or isinstance(model, ByNameModel))
    return [
        Coded("new-config-key", f"--set {key} adds a key that the config did not have. {suggestion(key, known)}")
        for key in new
    ]


def _dotted_keys(values: Mapping[str, object]) -> set[str]:
    nested = ((key, value) for key, value in values.items() if isinstance(value, Mapping))
    return {*values, *(f"{key}.{inner}" for key, value in nested for inner in _dotted_keys(value))}


def _with_main_stop_first(generation: Generation, tokenizer: Tokenizer | None) -> Generation:
    """Of several stop ids, the tokenizer's own ends a turn: Llama 3.1 lists it last."""
    if tokenizer and len(generation.stop_ids) > 1:
        with suppress(InputError):  # A damaged tokenizer is reported where it is needed, and may yet be replaced.
            eos = tokenizer.eos_id
            return replace(generation, stop_ids=tuple(sorted(generation.stop_ids, key=lambda id: id != eos)))
    return generation

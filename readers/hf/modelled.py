"""Reading a checkpoint through its family, as a canonical model."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from ...canonical.checkpoint import Checkpoint, Reading
from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...common.coded import Coded
from ...common.errors import InputError
from ...common.fields import Fields, integer
from ...families import Family, family_for, is_widely_served
from ...runtime_formats.quantized import decode
from ...storage.location import Location
from ..common.assemble import Expected, best_naming
from .classes import refuse_own_class
from .tasks import refuse_other_tasks
from .tensors import assemble_hf


def is_known_in_full(fields: Fields) -> bool:
    """Whether the family is so widely served that a checkpoint which does not fit it is at fault, and not a variant."""
    family = _family_if_any(fields)
    return family is not None and is_widely_served(family)


def has_own_code(fields: Fields) -> bool:
    """Whether the config names modelling code that may compute something else than its family."""
    code = fields.values.get("auto_map")
    if not isinstance(code, dict) or not any(str(key).startswith("AutoModel") for key in code):
        return False
    family = _family_if_any(fields)
    return not (family and family.ships_code)


def read_modelled(checkpoint: Checkpoint, fields: Fields, folder: Location | None) -> DecoderModel:
    family = family_for(fields)
    refuse_other_tasks(fields, folder)
    refuse_own_class(fields, family)
    config = family.read_config(fields)
    found = decode(checkpoint.tensors, fields, folder, checkpoint.where)
    naming, slots = expected = best_naming(family.namings, config, found.floats)
    model = assemble_hf(family, config, expected, found, checkpoint.where)
    losses = (*model.warnings, *_own_code_warning(fields, family))
    left_out = tuple(name for name in naming.all_left_out(checkpoint.tensors) if name not in slots)
    can_be_rewritten = not (left_out or checkpoint.is_wrapper or has_own_code(fields))
    reading = Reading(
        model.config,
        model.tensors,
        losses,
        left_out=left_out,
        unread_keys=tuple(key for key in fields.values if key not in fields.asked),
        is_respelled=can_be_rewritten and _is_outdated(fields, family, model.config, expected, found.floats),
        slots=slots,
    )
    warnings = (*losses, *family.warnings(fields), *_unused_window(fields, family, config))
    return replace(model, checkpoint=replace(checkpoint, reading=reading), warnings=warnings)


def _is_outdated(fields: Fields, family: Family, config: Config, expected: Expected, names: Collection[str]) -> bool:
    """Whether it has a model type, or names for its tensors, that today's consumers do not all know."""
    stated = fields.values.get("model_type")
    if not stated or (stated != family.model_type and is_widely_served(family)):
        return True
    if stated == "mistral" and fields.values.get("layer_types"):  # Its class ignores them. Ministral's does not.
        return True
    current = family.namings[0]
    if current.name_of("embed") not in names:
        return True
    return expected.naming != current.adapted(config) and not all(name in names for name in current.slots(config))


def _family_if_any(fields: Fields) -> Family | None:
    try:
        return family_for(fields)
    except InputError:
        return None


def _own_code_warning(fields: Fields, family: Family) -> Iterator[str]:
    if (code := fields.section("auto_map").raw("AutoModelForCausalLM")) and not family.ships_code:
        yield Coded(
            "own-code-not-run",
            f"{fields.origin} names code of its own ({code}). It is not run, so this is read as {family.architecture}.",
        )


def _unused_window(fields: Fields, family: Family, config: Config) -> Iterator[str]:
    if family.model_type == "llama" and fields.get("sliding_window", integer, config.context) < config.context:
        yield Coded(
            "window-not-used",
            f"{fields.origin} gives a sliding_window, which {family.architecture} does not have, so it is not used. "
            "If the model was trained with it, add --set model_type=mistral.",
        )

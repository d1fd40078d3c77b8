"""Reading a checkpoint through its family, as a canonical model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...canonical.checkpoint import Checkpoint, Reading
from ...canonical.config import Config
from ...canonical.model import Model
from ...common.coded import Coded
from ...common.errors import InputError
from ...common.fields import Fields, integer
from ...families import Family, family_for
from ...runtime_formats.quantized import decode
from ...storage.location import Location
from ..common.assemble import best_naming
from .quantized import assemble_decoded
from .tasks import refuse_other_tasks

RESPELLED = (
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("phi", "phi-msft", "mixformer-sequential", "phi3"),
    *("gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "opt", "openai-gpt"),
)
"""The model types that have been stored in many ways over the years. `export hf` writes them in the current one."""


def is_respelled(fields: Fields) -> bool:
    if model_type := fields.values.get("model_type"):
        return model_type in RESPELLED
    family = _family_if_any(fields)
    return family is not None and family.model_type in RESPELLED


def has_own_code(fields: Fields) -> bool:
    """Whether the config names modelling code that may compute something else than its family."""
    code = fields.values.get("auto_map")
    if not isinstance(code, dict) or not any(str(key).startswith("AutoModel") for key in code):
        return False
    family = _family_if_any(fields)
    return not (family and family.ships_code)


def read_modelled(checkpoint: Checkpoint, fields: Fields, folder: Location | None) -> Model:
    family = family_for(fields)
    refuse_other_tasks(fields, folder)
    config = family.read_config(fields)
    found = decode(checkpoint.tensors, fields, folder, checkpoint.where)
    naming, slots = expected = best_naming(family.namings, config, found.floats)
    model = assemble_decoded(family, config, expected, found, checkpoint.where)
    losses = (*model.warnings, *_own_code_warning(fields, family))
    reading = Reading(
        model.config,
        model.tensors,
        losses,
        left_out=tuple(name for name in naming.all_left_out(checkpoint.tensors) if name not in slots),
        unread_keys=tuple(key for key in fields.values if key not in fields.asked),
        is_respelled=is_respelled(fields) and not has_own_code(fields),
        slots=slots,
    )
    warnings = (*losses, *family.warnings(fields), *_unused_window(fields, family, config))
    return replace(model, checkpoint=replace(checkpoint, reading=reading), warnings=warnings)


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

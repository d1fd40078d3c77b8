"""The parts of `load` that are for training runs: choosing a step, --config, and a run's adapter."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..canonical.model import Model
from ..common.errors import InputError
from ..common.fields import Fields
from ..readers import trainers
from ..readers.trainers.folders import find_container, whole_model_in
from ..readers.trainers.steps import choose_step, may_be_a_run
from ..storage.location import Location
from ..storage.resolve import locate


def step_of(location: Location, layout_of: Callable[[Location], str | None]) -> Location:
    """`location`, or one step if it is a run's folder. That step is what a manifest records, as the run may go on."""
    is_run = may_be_a_run(location) and layout_of(location) in (None, "hf")  # A config.json is enough for "hf".
    step = choose_step(location) if is_run else None
    if step is None:
        return whole_model_in(location)
    folder = whole_model_in(step.folder)
    folder.warnings = (*location.warnings, step.note)
    return folder


def located_config(config: Any) -> Location | Fields | None:
    """A hub model is streamed, since usually only its small files are needed."""
    if config is None:
        return None
    if isinstance(config, str | os.PathLike):
        return locate(config, stream=True)
    return Fields(config.to_dict() if hasattr(config, "to_dict") else config, "The given config")


def read_run(
    source: Location,
    layout: str | None,
    overrides: Mapping[str, Any],
    config: Location | Fields | None,
    adapters: Sequence[Location],
) -> Model:
    from ..readers.trainers import model

    if layout not in (None, "hf", "trainers"):
        raise InputError(f"{source} is a {layout} checkpoint, which has its own config. To change that, use --set.")
    if find_container(source) is None:
        raise InputError(f"{source} holds no weights for --config to describe. Give their file or their folder.")
    if layout == "trainers" and any(adapter.address == source.address for adapter in adapters):
        raise InputError(f"A LoRA in {source} is merged anyway, so with --lora it would be merged twice. Leave it out.")
    return model.read_run(source, overrides, config, adapters)


def with_adapter(base: Model, adapter: Location) -> Model:
    """--lora names a folder that peft saved, or a run."""
    from ..readers.lora.merge import merge_lora
    from ..readers.trainers.model import merge_run

    return merge_run(base, adapter) if trainers.detect(adapter) else merge_lora(base, adapter)

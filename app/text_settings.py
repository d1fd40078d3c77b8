"""What lies beside the weights and shapes generated text must have its effect in an export, or be named."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..canonical.model import Model
from ..common.coded import Coded
from ..common.errors import listing
from ..readers.common.generation import NEUTRAL_SAMPLING
from ..runtime_formats.plan import Plan


def stopping_at_end_token(model: Model) -> Model:
    """A fine-tune often changes the tokenizer's end token and leaves the configs alone. It would then never stop."""
    end, stop_ids = model.tokenizer.eos_id if model.tokenizer else None, model.generation.stop_ids
    if end is None or end in stop_ids:
        return model
    return replace(model, generation=replace(model.generation, stop_ids=(*stop_ids, end)))


def text_warnings(model: Model, plan: Plan) -> Iterator[str]:
    written, tokenizer = {file.name for file in plan.files}, model.tokenizer
    if tokenizer:
        yield from tokenizer.warnings()
    lost = [each for each in tokenizer.only_in_files if each not in plan.tokenizer_settings] if tokenizer else []
    if lost and "tokenizer_config.json" not in written:
        yield Coded(
            "tokenizer-settings-lost",
            f"This target has no place for the tokenizer's {listing(lost)}.",
        )
    settings = {key: value for key, value in model.generation.settings.items() if key not in plan.sampling}
    sampling = [
        f"{key}={settings[key]}" for key, neutral in NEUTRAL_SAMPLING.items() if settings.get(key, neutral) != neutral
    ]
    if sampling and "generation_config.json" not in written:
        yield Coded(
            "sampling-defaults-lost",
            f"This target has no place for the model's sampling defaults: {listing(sampling, 20)}. "
            "Give them to the runtime.",
        )

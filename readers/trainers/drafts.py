"""The layers that draft tokens. transformers neither loads nor saves them, so a run has only their count."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ...canonical.model import Model
from ...common.coded import Coded
from ...families.drafts import COUNTS, false_counts, with_true_counts


def with_true_count(model: Model, overrides: Collection[str], advice: str = "") -> Model:
    checkpoint = model.checkpoint
    assert checkpoint
    stated = false_counts(checkpoint.config, checkpoint.tensors)
    if not stated or any(key.endswith(COUNTS) for key in overrides):
        return model
    message = f"The model has no layers that draft tokens, so {stated[0]} is set to 0. Its text is the same. {advice}"
    warning = Coded("draft-layers-absent", message.strip())
    checkpoint = replace(checkpoint, config=with_true_counts(checkpoint.config, checkpoint.tensors))
    return replace(model, checkpoint=checkpoint, warnings=(*model.warnings, warning))

"""Steps 3 to 5 where the export or its source is known by name only, so that our own forward pass has no part."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from ..canonical.model import ByNameModel, Model
from ..common.errors import InputError, listing
from ..families import portable_config
from ..families.drafts import with_true_counts
from .distance import distance
from .export import Export
from .report import Step, counted, judged
from .requantised import comparable
from .sample import plain_prompt
from .stored_files import compare_files
from .stored_values import compare_stored, key_faults
from .tensor_values import how_close
from .tokens import check_tokens, require_tokenizer
from .transformers_reference import Reference

_SAME_WEIGHTS = 1e-3
"""As a share of the largest logit: what a merge in fp32 may cost."""
_UNKNOWN = "Whether the tensors are all that the model's class needs, as the model is known by name only."


def is_text_model_of(export: Export, source: Model) -> bool:
    """Whether the export is the language model of a wrapper that is not modelled as a whole."""
    ours, theirs = export.model.checkpoint, source.checkpoint
    return isinstance(source, ByNameModel) and bool(theirs and theirs.is_wrapper) and not (ours and ours.is_wrapper)


def check_by_name(export: Export, source: Model, reference: Reference | None, pool: Executor) -> dict[str, Step]:
    try:
        ours, as_compared = comparable(export, source)
    except InputError as error:
        return {"values": judged("", [str(error)])}
    theirs = as_compared.as_stored
    if ours is None or theirs is None:
        reason = next(each.reason for each in (export.model, source) if isinstance(each, ByNameModel))
        return {"values": judged("", [f"{export.location} is not the same kind of model as its source. {reason}"])}
    compared = compare_stored(export, ours, theirs, theirs.tensors, pool)
    files = compare_files(export, as_compared)
    config = with_true_counts(theirs.config, theirs.tensors)
    if source.tokenizer is not theirs.tokenizer:  # Another tokenizer brings its own ids, which step 5 compares.
        config |= {key: value for key, value in ours.config.items() if key.endswith("_token_id")}
    faults = [
        *key_faults(
            portable_config(with_true_counts(ours.config, ours.tensors)),
            portable_config(config),
            f"{ours.where}/config.json",
        ),
        *(each.fault for each in compared if each.fault),
    ]
    faults += key_faults(
        export.model.generation.settings, source.generation.settings, f"{ours.where}/generation_config.json"
    )
    if extra := [name for name in ours.tensors if name not in theirs.tensors]:
        faults.append(f"{ours.where} has tensors that the source lacks: {listing(extra)}.")
    is_rounded = any(each.changed for each in compared)
    values = counted(sum(tensor.size for tensor in ours.tensors.values()), "value")
    how = how_close(compared)
    summary = f"by name: every key of the config and {counted(files.same, 'file')} match, and {values} {how}"
    return {
        "values": judged(summary, [*faults, *files.faults], not_checked=() if reference else (_UNKNOWN,)),
        "logits": _check_logits(export, source, reference, is_rounded),
        "tokens": _check_tokens(export, source),
    }


def _check_logits(export: Export, source: Model, reference: Reference | None, is_rounded: bool) -> Step:
    """transformers runs both. What rounding costs is reported, and not judged."""
    if reference is None:
        return Step("not checked", "the model is known by name only; --reference transformers compares its logits")
    prompt = plain_prompt(source)
    try:
        truth = reference.logits(prompt)
    except InputError as error:
        return Step("not checked", str(error).rstrip("."))
    if "://" in export.location.folder.address:
        return Step("not checked", "transformers loads only a local export")
    try:
        logits = reference.logits_of(export.location.folder.address, prompt)
    except InputError as error:
        return judged("", [str(error)])
    if logits.shape != truth.shape or not np.isfinite(logits).all():
        return judged(
            "", [f"In transformers, {export.location} gives logits that are not finite, or of another shape."]
        )
    cost = distance(logits, truth)
    summary = f"{cost} ({len(prompt.ids)} tokens, both run by transformers)"
    differs = cost.max_error > _SAME_WEIGHTS * np.abs(truth).max()
    faults = [f"In transformers, {export.location} does not give the source's logits: {cost}."] if differs else []
    return replace(Step("reported", summary) if is_rounded else judged(summary, faults), figures=cost._asdict())


def _check_tokens(export: Export, source: Model) -> Step:
    try:
        return check_tokens(export, source, require_tokenizer)
    except InputError:
        return Step("not checked", "weightcast cannot run the source's tokenizer; step 3 has compared its files")

"""Step 3 for what lies around the decoder: its pooling, its draft layer, and its target's further files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import ml_dtypes
import numpy as np

from ..canonical.checkpoint import original_dtype
from ..canonical.model import DecoderModel, DraftLayer, Model
from ..common.errors import InputError, listing
from ..exporters.drafts import drafts_of
from ..exporters.gguf.pooling import with_asked_pooling
from ..quantization.views import comes_from_codes
from ..tensors.dtypes import BF16, F16, F32
from ..tensors.tensor import Tensor
from .export import Export
from .report import Step, judged
from .rules import TargetRules

_OF_CODES = 0.3
"""The error of the coarsest block type, as a share of a block's length. Another tensor's values are off by 1.4."""


def opened(model: Model) -> Model:
    """The decoder within it, if there is one."""
    with suppress(InputError):
        return model.as_whole()
    return model


def with_other_parts(values: Step, export: Export, source: DecoderModel, rules: TargetRules) -> Step:
    """`values` is the step for the decoder itself."""
    parts, faults = [], []
    try:
        for part, found in _compared(export, source, rules):
            parts.append(part)
            faults += found
    except InputError as error:
        faults.append(str(error))
    if faults:
        return judged("", [*values.failures, *faults], limits=values.limits, not_checked=values.not_checked)
    if parts and values.status == "passed":
        return replace(values, summary=f"{values.summary}; and so does its {' and its '.join(parts)}")
    return values


def _compared(export: Export, source: DecoderModel, rules: TargetRules) -> Iterator[tuple[str, list[str]]]:
    ours = export.decoder
    if export.manifest and not source.pooling:
        source = with_asked_pooling(source, export.manifest.job.options.get("pooling"))
    if ours.pooling or source.pooling:
        yield "pooling", list(_pooling_faults(export, source))
    is_as_stored = ours.checkpoint and source.checkpoint  # Then the draft layer has been compared by name.
    if not is_as_stored and (drafts := drafts_of(ours)):
        theirs = _tensors_of(drafts_of(source))
        yield "draft layer", list(tensor_faults(_tensors_of(drafts), theirs, "The draft layer"))
    if rules.check_further_files:
        yield from rules.check_further_files(export, source)


def _tensors_of(drafts: Sequence[DraftLayer]) -> dict[str, Tensor]:
    return {f"{index}.{name}": each for index, draft in enumerate(drafts) for name, each in draft.tensors.items()}


def _pooling_faults(export: Export, source: DecoderModel) -> Iterator[str]:
    ours, theirs = export.decoder.pooling, source.pooling
    if ours is None or theirs is None:
        kinds = [each.task if each else "a text generator" for each in (ours, theirs)]
        yield f"{export.location} is {kinds[0]}, and its source is {kinds[1]}."
        return
    for name in ("tokens", "is_normalised", "labels", "pair_template"):
        if (found := getattr(ours, name)) != (wanted := getattr(theirs, name)):
            yield f"The pooling of {export.location}: {name} is {found!r:.80}, but the source's is {wanted!r:.80}."
    if ours.classifier and theirs.classifier:
        yield from tensor_faults({"weight": ours.classifier}, {"weight": theirs.classifier}, "The classifier")


def tensor_faults(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], where: str) -> Iterator[str]:
    if odd := sorted(ours.keys() ^ theirs.keys()):
        yield f"{where} and the source's do not have the same tensors: {listing(odd, 3)}."
    for name in ours.keys() & theirs.keys():
        if ours[name].shape != theirs[name].shape or _differs(ours[name], theirs[name]):
            yield f"{where}: {name} does not hold the source's values."


def _differs(stored: Tensor, wanted: Tensor) -> bool:
    """By more than rounding to its type explains. A gain may have been rounded while it was stored less 1."""
    is_gain = len(stored.shape) == 1
    step = float(ml_dtypes.finfo(original_dtype(stored, otherwise=BF16)).eps)
    floor = step if is_gain else float(np.finfo(F16).smallest_subnormal)
    is_coded, matrix = comes_from_codes([stored]), wanted.reshape(wanted.rows, wanted.columns)
    for row, values in stored.blocks():
        truth = matrix[row : row + len(values)].numpy(F32)
        if is_coded:
            if np.linalg.norm(values - truth) > _OF_CODES * np.linalg.norm(truth):
                return True
        elif not np.allclose(values, truth, rtol=step, atol=floor):
            return True
    return False

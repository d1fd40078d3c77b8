"""Step 3 for what lies around the decoder: its pooling, its draft layer, and a GGUF file's projector."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import ml_dtypes
import numpy as np

from ..canonical.checkpoint import original_dtype
from ..canonical.model import DecoderModel, Model
from ..common.errors import InputError, listing
from ..exporters.drafts import draft_of
from ..exporters.gguf.pooling import with_asked_pooling
from ..exporters.gguf.projector import projector_of
from ..quantization.views import comes_from_codes
from ..readers.hf.bounds import with_bounds_unchecked
from ..runtime_formats.gguf.layout import projector_name, stem_of
from ..runtime_formats.gguf.reader import read_gguf
from ..storage.location import Location
from ..tensors.dtypes import BF16, F16, F32
from ..tensors.tensor import Tensor
from .export import Export
from .report import Step, judged

_OF_CODES = 0.3
"""The error of the coarsest block type, as a share of a block's length. Another tensor's values are off by 1.4."""


def opened(model: Model) -> Model:
    """The decoder within it, if there is one."""
    with suppress(InputError):
        return model.as_whole()
    return model


def with_other_parts(values: Step, export: Export, source: DecoderModel) -> Step:
    """`values` is the step for the decoder itself."""
    parts, faults = [], []
    try:
        for part, found in _compared(export, source):
            parts.append(part)
            faults += found
    except InputError as error:
        faults.append(str(error))
    if faults:
        return judged("", [*values.failures, *faults], limits=values.limits, not_checked=values.not_checked)
    if parts and values.status == "passed":
        return replace(values, summary=f"{values.summary}; and so does its {' and its '.join(parts)}")
    return values


def _compared(export: Export, source: DecoderModel) -> Iterator[tuple[str, list[str]]]:
    ours = export.decoder
    if export.manifest and not source.pooling:
        source = with_asked_pooling(source, export.manifest.job.options.get("pooling"))
    if ours.pooling or source.pooling:
        yield "pooling", list(_pooling_faults(export, source))
    is_as_stored = ours.checkpoint and source.checkpoint  # Then the draft layer has been compared by name.
    if not is_as_stored and (draft := draft_of(ours)):
        theirs = draft_of(source)
        yield "draft layer", list(_faults(draft.tensors, theirs.tensors if theirs else {}, "The draft layer"))
    if ours.layout == "gguf" and (file := _projector_file(export)):
        yield "projector", list(_projector_faults(file, source))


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
        yield from _faults({"weight": ours.classifier}, {"weight": theirs.classifier}, "The classifier")


def _projector_file(export: Export) -> Location | None:
    """None if the export has none. One that its manifest lists and that is gone has failed the first step."""
    file = export.location.parent / projector_name(stem_of(export.location.name))
    is_its_own = export.manifest is None or any(each.name == file.name for each in export.manifest.files)
    return file if is_its_own and file.is_file() else None


def _projector_faults(file: Location, source: DecoderModel) -> Iterator[str]:
    """No reader has a model of a tower, so the file is held to the exporter's account of the source's."""
    wanted, contents = projector_of(source), read_gguf(file)
    if wanted is None:
        yield f"{file} is a projector, and the source has no tower."
        return
    for key, value in wanted.keys.items():
        found = contents.keys.get(key)
        if found is not None and not _is_same(found, value):
            yield f"{file}: {key} is {found}, but the source's is {value}."
        elif found is None and not key.endswith("scale_factor"):  # Other converters leave out the usual one.
            yield f"{file} lacks the key {key}."
    yield from _faults(with_bounds_unchecked(contents.tensors), wanted.tensors, str(file))


def _is_same(found: object, wanted: object) -> bool:
    if isinstance(found, str) or isinstance(wanted, str):
        return found == wanted
    ours, theirs = np.asarray(found), np.asarray(wanted)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=0)


def _faults(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], where: str) -> Iterator[str]:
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
    for row, values in stored.blocks():
        truth = wanted.reshape(wanted.rows, wanted.columns)[row : row + len(values)].numpy(F32)
        if comes_from_codes([stored]):
            if np.linalg.norm(values - truth) > _OF_CODES * np.linalg.norm(truth):
                return True
        elif not np.allclose(values, truth, rtol=step, atol=floor):
            return True
    return False

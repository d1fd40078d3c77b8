"""Step 3 by name: each stored tensor and each key of the config against the source's."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from ..canonical.checkpoint import WIDE_FLOATS, Checkpoint
from ..canonical.model import ByNameModel
from ..common.errors import listing
from ..runtime_formats.checks import differing_blocks
from ..runtime_formats.local_paths import without_noted_paths
from ..tensors.tensor import Tensor
from .export import Export
from .tensor_values import Comparison, compare_tensors

_MAY_DIFFER = ("dtype", "torch_dtype", "transformers_version", "transformers_weights", "_name_or_path")
_ABSENT = "absent"


def compare_stored(
    export: Export, ours: Checkpoint, theirs: Checkpoint, names: Collection[str], pool: Executor
) -> list[Comparison]:
    """Of the source's tensors, those in `names`. Floats may be rounded, and codes must keep their bits."""
    found, floats = [], {}
    if missing := [name for name in names if name not in ours.tensors]:
        found.append(Comparison(False, f"{ours.where} lacks {listing(missing)}."))
    codes = []
    for name in (name for name in names if name in ours.tensors):
        stored, source = ours.tensors[name], theirs.tensors[name]
        are_floats = stored.dtype in WIDE_FLOATS and source.dtype in WIDE_FLOATS
        if stored.shape != source.shape or (stored.dtype != source.dtype and not are_floats):
            fault = f"{stored.label} is {_form(stored)}, but the source's is {_form(source)}."
            found.append(Comparison(False, fault))
        elif are_floats and stored.size:
            floats[name] = stored
        elif stored.size:
            codes.append((stored, source))
    written, expected = ByNameModel.of(replace(ours, tensors=floats), ""), ByNameModel.of(theirs, "")
    return [*found, *pool.map(_same_bits, codes), *compare_tensors(export, written, expected, (), pool)]


def key_faults(ours: Mapping[str, Any], theirs: Mapping[str, Any], where: str, prefix: str = "") -> Iterator[str]:
    ours, theirs = without_noted_paths(dict(ours)), without_noted_paths(dict(theirs))
    for key in dict.fromkeys([*theirs, *ours]):
        got, wanted = ours.get(key), theirs.get(key)
        if isinstance(got, Mapping) and isinstance(wanted, Mapping):
            yield from key_faults(_as_json(got), _as_json(wanted), where, f"{prefix}{key}.")
        elif key not in _MAY_DIFFER and (_as_json(got), key in ours) != (_as_json(wanted), key in theirs):
            shown = [json.dumps(each[key], default=str)[:80] if key in each else _ABSENT for each in (ours, theirs)]
            yield f"{where}: {prefix}{key} is {shown[0]}, but the source's is {shown[1]}."


def _as_json(value: Any) -> Any:
    """A module's config has tuples, and numbers for keys. NaN becomes text, so that it equals itself."""
    return json.loads(json.dumps(value, default=str), parse_constant=str)


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _same_bits(pair: tuple[Tensor, Tensor]) -> Comparison:
    for row, ours, theirs in differing_blocks(*pair):
        first = row + int(np.argmax((ours.view(np.uint8) != theirs.view(np.uint8)).any(axis=1)))
        return Comparison(False, f"{pair[0].label} is wrong: its row {first} does not have the source's bits.")
    return Comparison(False)

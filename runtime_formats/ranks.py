"""Telling the file of one rank from a second copy of another's, which no name or shape shows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ..common.errors import InputError
from ..tensors.dtypes import FLOATS
from ..tensors.tensor import Tensor

_SAMPLE = 256
_Groups = list[tuple[list[str], bool]]
"""Ranks that are alike so far, and whether any of their values vary."""


def refuse_repeated_rank(ranks: Mapping[str, Iterable[Tensor]]) -> None:
    """`ranks` has each file's tensors, of which at least some are that rank's own.

    It reads a few values of one tensor after another, until all ranks differ. Constant values prove nothing.
    """
    samples = {file: itertools.chain.from_iterable(map(_samples, tensors)) for file, tensors in ranks.items()}
    waiting: _Groups = [(list(ranks), False)]
    while waiting:
        files, vary = waiting.pop()
        if len(files) < 2:
            continue
        alike = defaultdict(list)
        for file in files:
            alike[next(samples[file], None)].append(file)
        if len(ended := alike.pop(None, [])) > 1 and vary:
            raise InputError(
                f"{ended[0]} and {ended[1]} hold the same values, so one rank's file is there twice, and another's is "
                "lost. Copy each rank's own file again."
            )
        waiting += [(group, vary or len(set(sample)) > 1) for sample, group in alike.items() if sample]


def _samples(tensor: Tensor) -> Iterator[tuple[float, ...]]:
    """From its start, its middle and its end."""
    if not tensor.size or tensor.dtype not in FLOATS:
        return
    width = min(tensor.columns, _SAMPLE)
    height = min(tensor.rows, _SAMPLE // width)
    for row in sorted({0, (tensor.rows - height) // 2, tensor.rows - height}):
        out = np.empty((height, width), tensor.dtype)
        tensor.read_into(out, row)
        yield tuple(out.ravel().tolist())

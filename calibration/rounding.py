"""GPTQ for the matrices of one layer. It needs only the layer's inputs, so another machine can do it."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..common.arithmetic import ceil_div
from ..common.errors import StorageError
from ..engines.forward.threads import blas_threads
from ..quantization.algorithms import gptq
from ..quantization.statistics import LEAST_TOKENS, LOOKUP_WEIGHT
from ..storage.local import LocalFile
from ..storage.stopping import worker_pool
from ..tensors.arrays import beside
from ..tensors.dtypes import Array
from .cache import ELSEWHERE
from .deferred import Deferred
from .hessians import Chunk, hessian_of
from .memory import Budget, hessian_bytes, strip_rows


class _Input(NamedTuple):
    """All the rows that meet it share one factored Hessian."""

    columns: int
    group: int
    chunks: tuple[Chunk, ...]
    column_order: tuple[int, ...]
    """Empty for the canonical one."""
    is_looked_up: bool

    @property
    def tokens(self) -> int:
        return sum(chunk.tokens for chunk in self.chunks)


class _Rows(NamedTuple):
    matrix: Deferred
    rows: range


@dataclass(frozen=True)
class LayerRounding:
    matrices: Sequence[Deferred]
    inputs: Path
    chunks: Mapping[str, Sequence[Chunk]]
    """Where in `inputs` those of each canonical matrix are."""
    budget: Budget

    def __call__(self, threads: int) -> None:
        """Write each matrix's file."""
        if not self.inputs.is_file():
            raise StorageError(f"A worker cannot see {self.inputs.parent}. {ELSEWHERE} that all machines share.")
        threads, by_input = min(threads, self.budget.threads), self._by_input()
        with blas_threads(1), worker_pool(threads) as pool, worker_pool(threads) as factoring:
            scarce = [each for each in by_input if each.tokens < LEAST_TOKENS]
            self._write([(rows, None) for each in scarce for rows in by_input.pop(each)], pool)
            for batch in self._batches(sorted(by_input), threads):
                self._round({each: by_input[each] for each in batch}, pool, factoring)
            list(pool.map(Deferred.seal, self.matrices))

    def _by_input(self) -> dict[_Input, list[_Rows]]:
        by_input = defaultdict(list)
        for matrix in self.matrices:
            weight, names = matrix.linear.weight, matrix.linear.distinct_inputs
            height, order = weight.rows // len(names), matrix.linear.column_order
            column_order = () if order is None else tuple(order.tolist())
            for top, name in zip(range(0, weight.rows, height), names, strict=True):
                chunks = tuple(sorted(self.chunks.get(name, ())))
                group = gptq.group_of(matrix.encoder.grid)
                shared = _Input(weight.columns, group, chunks, column_order, matrix.linear.is_looked_up)
                by_input[shared].append(_Rows(matrix, range(top, top + height)))
        return by_input

    def _batches(self, inputs: Sequence[_Input], threads: int) -> Iterator[list[_Input]]:
        """Hessians of one size are factored side by side, as far as they fit."""
        for columns, alike in itertools.groupby(inputs, lambda each: each.columns):
            count = max(1, min(threads, self.budget.hessians // hessian_bytes(columns)))
            while batch := list(itertools.islice(alike, count)):
                yield batch

    def _round(self, batch: Mapping[_Input, list[_Rows]], pool: Executor, factoring: Executor) -> None:
        def factor(of: _Input, hessian: Array) -> gptq.Factored:
            grid = batch[of][0].matrix.encoder.grid
            return gptq.factor(hessian, of.tokens, grid, None if self.budget.device else pool)

        factors = list(factoring.map(factor, batch, [self._hessian(each, pool) for each in batch]))
        self._write([(rows, each) for users, each in zip(batch.values(), factors, strict=True) for rows in users], pool)

    def _write(self, work: Sequence[tuple[_Rows, gptq.Factored | None]], pool: Executor) -> None:
        """Rows without a Hessian are searched."""
        strips = [
            functools.partial(_write_rows, matrix, strip, factored)
            for (matrix, rows), factored in work
            for strip in _strips(rows, strip_rows(matrix.linear.weight.columns))
        ]
        list(pool.map(lambda write_strip: write_strip(), strips))

    def _hessian(self, of: _Input, pool: Executor) -> Array:
        file = LocalFile(self.inputs)
        hessian = hessian_of(file, of.chunks, of.columns, of.column_order, self.budget.device, pool)
        if of.is_looked_up:
            diagonal = beside(hessian, np.arange(of.columns))
            hessian[diagonal, diagonal] += LOOKUP_WEIGHT * hessian.diagonal().mean()
        return hessian


def _strips(rows: range, most: int) -> list[range]:
    """Of about one size, which does not depend on the threads."""
    step = ceil_div(len(rows), ceil_div(len(rows), most))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _write_rows(matrix: Deferred, rows: range, factored: gptq.Factored | None) -> None:
    fields = gptq.round_rows(matrix.encoder, rows, factored) if factored else matrix.searched(rows)
    matrix.write(rows.start, fields)

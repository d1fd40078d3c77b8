"""How passes share the cores: by threads of our own, since BLAS's would idle while a block of weights is read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ...storage.stopping import worker_pool

Item = TypeVar("Item")
Result = TypeVar("Result")
_BLAS = ThreadpoolController()


def blas_threads(count: int) -> AbstractContextManager[object]:
    limit: AbstractContextManager[object] = _BLAS.limit(limits=count, user_api="blas")
    return limit


def side_by_side(run: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """`map`, on threads that do not warn of an overflow, which a faulty model may cause."""

    def quietly(item: Item) -> Result:
        with np.errstate(all="ignore"):
            return run(item)

    with blas_threads(1), worker_pool(threads) as pool:
        return list(pool.map(quietly, items))

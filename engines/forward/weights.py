"""A model's weights as the forward pass uses them: in fp32, and in blocks of rows to bound memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from ...canonical.model import DecoderModel
from ...canonical.parts.norm import Norm
from ...storage.local import LocalFile
from ...storage.stopping import check_stop
from ...tensors import bf16_products, kernels
from ...tensors.arrays import namespace, to_device, widened
from ...tensors.compose import from_array
from ...tensors.dtypes import BF16, F16, F32, Array, DType
from ...tensors.scratch import scratch
from ...tensors.stored import Stored
from ...tensors.tensor import Tensor

_BLOCK_BYTES = 4 << 20


class Hooks(NamedTuple):
    """Where a caller may watch or change the forward pass. Each takes a name and values, and returns the values."""

    on_input: Callable[[str, Array], Array] = lambda matrix, x: x
    on_cache: Callable[[str, Array], Array] = lambda name, new: new
    """For what enters the kv cache, by a name such as "layers.0.attn.k"."""


class Arithmetic(NamedTuple):
    """Where the forward pass runs, and how exactly."""

    device: str | None = None
    """torch's name for it. None means numpy."""
    in_bf16: bool = False
    """Whether numpy's products round both factors to bf16 first, as a GPU's do, to be twice as fast."""


EXACT = Arithmetic()


class Weights:
    def __init__(
        self,
        model: DecoderModel,
        hooks: Hooks,
        keeps: bool = False,
        pool: Executor | None = None,
        arithmetic: Arithmetic = EXACT,
    ) -> None:
        """With `keeps`, each tensor is read once and then held. A `pool` takes the blocks of a product."""
        self._model, self._hooks, self._keeps, self._pool = model, hooks, keeps, pool
        self._device, self._in_bf16 = arithmetic
        self._reading = threading.Lock()
        self._kept: dict[tuple[str, DType], Array] = {}

    def linear(self, module: str, x: Array) -> Array:
        result = self.product(f"{module}.weight", x)
        if f"{module}.bias" in self._model.tensors:
            result += self.whole(f"{module}.bias")
        return result

    def norm(self, module: str, norm: Norm, x: Array, groups: int = 1) -> Array:
        """With `groups`, each of that many runs of the last axis is normalised alone."""
        runs = x.reshape(*x.shape[:-1], groups, -1)
        if norm.kind == "layer":
            runs = runs - runs.mean(axis=-1, keepdims=True)
        sizes = namespace(x).sqrt((runs * runs).mean(axis=-1, keepdims=True) + norm.eps)
        normed: Array = (runs / sizes).reshape(x.shape)
        if norm.gain:
            gain = self.whole(f"{module}.weight")
            normed *= gain + 1 if norm.offset else gain
        if norm.bias:
            normed += self.whole(f"{module}.bias")
        return normed

    def product(self, name: str, x: Array) -> Array:
        """x @ weight.T."""
        check_stop()
        x = self._hooks.on_input(name, x)
        if self._device or (self._keeps and not self._pool):
            direct: Array = x @ self.whole(name).T
            return direct
        weight = self._model[name]
        is_local = isinstance(weight, Stored) and isinstance(weight.source, LocalFile)
        if self._keeps and not is_local:  # The system's cache gives a local file's blocks as fast as memory does.
            weight = from_array(self._read(name, weight.dtype))
        if self._in_bf16 and weight.columns % 2 == 0:
            packed = bf16_products.packed(x)
            return self._by_blocks(weight, BF16, len(x), lambda block, out: _bf16_product(block, packed, out))
        columns = np.empty(x.shape[::-1], F32)
        kernels.transpose(np.ascontiguousarray(x, F32), columns)
        return self._by_blocks(weight, F32, len(x), lambda block, out: np.matmul(block, columns, out=out))

    def _by_blocks(
        self, weight: Tensor, dtype: DType, tokens: int, multiply: Callable[[Array, Array], object]
    ) -> Array:
        """`multiply` gives a block's product with a column for each token, which is the faster way round."""
        step = max(1, _BLOCK_BYTES // (max(weight.columns, 4 * tokens) * F32.itemsize))
        result = np.empty((tokens, weight.rows), F32)

        def fill(top: int) -> None:
            height = min(step, weight.rows - top)
            with scratch((height, weight.columns), dtype) as block, scratch((height, tokens), F32) as sums:
                weight.read_into(block, top)
                with np.errstate(all="ignore"):
                    multiply(block, sums)
                kernels.transpose(sums, result[:, top : top + height])

        each = self._pool.map if self._pool and weight.rows > step else map
        list(each(fill, range(0, weight.rows, step)))
        return result

    def rows(self, name: str, indices: Sequence[int]) -> Array:
        return to_device(self._model[name].take(indices).numpy(F32), self._device)

    def whole(self, name: str) -> Array:
        """A device gets it in its own dtype, since it widens faster than it is sent."""
        dtype = self._model[name].dtype
        return widened(self._read(name, dtype if self._device and dtype in (F16, BF16) else F32))

    def _read(self, name: str, dtype: DType) -> Array:
        if not self._keeps:
            return to_device(self._model[name].numpy(dtype), self._device)
        with self._reading:
            if (name, dtype) not in self._kept:
                self._kept[name, dtype] = to_device(self._model[name].numpy(dtype), self._device)
            return self._kept[name, dtype]


def _bf16_product(block: Array, packed: Array, out: Array) -> None:
    out.fill(0)
    bf16_products.add_product(out, block, packed)

"""Lazy tensors over torch's, on any device. They copy a block at a time, and never write to the original."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ...common.errors import InputError, UnsupportedError, import_extra
from ...tensors.compose import from_array
from ...tensors.dtypes import Array, DType
from ...tensors.tensor import Tensor

GATHER = (
    "Gather it first, with torch.distributed.checkpoint.state_dict.get_model_state_dict(model, "
    "options=StateDictOptions(full_state_dict=True, cpu_offload=True)) or accelerator.get_state_dict(model), "
    "and export that state dict with config=model.config."
)
DEVICE_BLOCK_BYTES = 8 << 20


class _Held(Tensor):
    unchecked = True

    def __init__(self, values: Any, label: str) -> None:
        name = str(values.dtype).removeprefix("torch.")
        super().__init__(values.shape, np.dtype(getattr(ml_dtypes, name, name)), label=label)
        self.values = values.detach().reshape(self.rows, self.columns)
        if values.device.type != "cpu":
            self.block_bytes = DEVICE_BLOCK_BYTES  # Each copy from a device waits for it.

    def produce(self, row: int, column: int, out: Array) -> None:
        target = import_extra("torch", "torch").from_numpy(out.view(f"i{out.itemsize}")).view(self.values.dtype)
        target.copy_(self.values[row : row + out.shape[0], column : column + out.shape[1]])


class Holder:
    """Gives tensors that share their memory one lazy tensor, which is how a tied head is recognised."""

    def __init__(self) -> None:
        self._held: dict[object, Tensor] = {}

    @property
    def main_dtype(self) -> DType:
        """That of the largest tensor. Adapters and norms are often kept wider than the weights."""
        return max(self._held.values(), key=lambda tensor: tensor.size).dtype

    def __call__(self, name: str, values: Any) -> Tensor:
        label = f"Tensor {name} in memory"
        if isinstance(values, np.ndarray):
            return self._held.setdefault(id(values), from_array(values, label))
        _refuse_unreadable(name, values)
        key = (values.device, values.data_ptr(), values.dtype, values.shape, values.stride())
        return self._held.setdefault(key, _Held(values, label))


def _refuse_unreadable(name: str, values: Any) -> None:
    kind = type(values).__name__
    if kind in ("DTensor", "ShardedTensor", "FlatParameter") or hasattr(values, "ds_id") or "_flat_param" in name:
        raise UnsupportedError(f"{name} is sharded across processes, so this one holds only a part. {GATHER}")
    if not hasattr(values, "data_ptr"):
        raise InputError(f"The state dict's {name} is a {kind}, not a tensor. Pass the model's own state_dict().")
    if values.is_meta:
        raise InputError(
            f"{name} is on the meta device, where it has no values: it was never loaded, or is offloaded. "
            "Load the model without offloading, or export its checkpoint folder."
        )
    packed = kind in ("Params4bit", "Int8Params") or hasattr(values, "__tensor_flatten__")
    if packed or values.is_quantized or values.is_sparse:
        raise UnsupportedError(
            f"{name} is quantised or packed ({kind}). Save the adapter, if there is one, and export the unquantised "
            "base with lora=ADAPTER; or call model.dequantize() first."
        )

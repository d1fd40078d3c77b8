"""The dtype of each tensor of a Hugging Face folder."""

from __future__ import annotations

from ...canonical.model import Model
from ...canonical.parts.tensor_spec import TensorSpec
from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor


def cast_unless_delicate(model: Model, spec: TensorSpec, dtype: DType) -> Tensor:
    """transformers computes with some tensors in fp32 whatever the model's dtype, so those are not rounded."""
    tensor = model[spec.name]
    return tensor if spec.keeps_precision and tensor.dtype.itemsize >= dtype.itemsize else tensor.astype(dtype)

"""Stand-ins for the GPU kernels of the PyTorch backend, for one prompt without a cache.

Everything around a kernel is TensorRT-LLM's own: which tensors and scales it gets, and what becomes of its result.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from . import attention, collectives, experts, indexer, products, recurrences

_MODULES = (attention, collectives, experts, indexer, products, recurrences)


@contextmanager
def installed():
    """An operator that has no stand-in is an AttributeError here, so that none is passed over."""
    operators = SimpleNamespace(**{name: each for module in _MODULES for name, each in module.OPERATORS.items()})
    with ExitStack() as stack:
        for namespace in ("trtllm", "tensorrt_llm"):
            stack.enter_context(mock.patch.object(torch.ops, namespace, operators))
        for module in _MODULES:
            for path, replacement in module.REPLACED.items():
                stack.enter_context(mock.patch(f"tensorrt_llm._torch.{path}", replacement))
        yield

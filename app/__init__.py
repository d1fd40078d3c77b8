"""Export LLM checkpoints for inference engines: right or refused, at copy speed, in constant memory.

model = weightcast.load("HuggingFaceTB/SmolLM2-135M-Instruct")
report = weightcast.export(model, "out/", target="trtllm", tp=3)
weightcast.verify("out/")
"""

import importlib
from typing import TYPE_CHECKING, Any

from .canonical.errors import InputError, StorageError, UnsupportedError, VerificationError, WeightcastError
from .version import __version__

if TYPE_CHECKING:
    from .canonical.model import Model
    from .exporting import ExportReport, export
    from .inspection import Inspection, inspect
    from .loading import load
    from .recipes import apply
    from .verification import VerificationReport, verify

__all__ = [
    "ExportReport",
    "InputError",
    "Inspection",
    "Model",
    "StorageError",
    "UnsupportedError",
    "VerificationError",
    "VerificationReport",
    "WeightcastError",
    "__version__",
    "apply",
    "export",
    "inspect",
    "load",
    "verify",
]

# Imported on first use, so that `weightcast --help` does not wait for numpy.
_MODULES = {
    "ExportReport": "exporting",
    "Inspection": "inspection",
    "Model": "canonical.model",
    "VerificationReport": "verification",
    "apply": "recipes",
    "export": "exporting",
    "inspect": "inspection",
    "load": "loading",
    "verify": "verification",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'weightcast' has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return __all__

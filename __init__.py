"""Export LLM checkpoints for inference engines: right or refused, at copy speed, in constant memory.

model = weightcast.load("HuggingFaceTB/SmolLM2-135M-Instruct")
report = weightcast.export(model, "out/", target="trtllm", tp=3)
weightcast.verify("out/")
"""

import importlib
from typing import TYPE_CHECKING, Any

from .common.errors import InputError, StorageError, UnsupportedError, VerificationError, WeightcastError
from .version import __version__

if TYPE_CHECKING:
    from .app.comparing import compare
    from .app.deployment.planner import plan
    from .app.deployment.report import DeploymentPlan
    from .app.exporting import ExportReport, export
    from .app.inspection import Inspection, inspect
    from .app.loading import load
    from .app.recipes import apply
    from .app.verifying import verify
    from .canonical.model import Model
    from .verification.comparison import Comparison
    from .verification.report import VerificationReport

__all__ = [
    "Comparison",
    "DeploymentPlan",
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
    "compare",
    "export",
    "inspect",
    "load",
    "plan",
    "verify",
]

# Imported on first use, so that `weightcast --help` does not wait for numpy.
_MODULES = {
    "Comparison": "verification.comparison",
    "DeploymentPlan": "app.deployment.report",
    "ExportReport": "app.exporting",
    "Inspection": "app.inspection",
    "Model": "canonical.model",
    "VerificationReport": "verification.report",
    "apply": "app.recipes",
    "compare": "app.comparing",
    "export": "app.exporting",
    "inspect": "app.inspection",
    "load": "app.loading",
    "plan": "app.deployment.planner",
    "verify": "app.verifying",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'weightcast' has no attribute {name!r}")
        value = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        if not isinstance(value, type):
            value = importlib.import_module(".app.keywords", __name__).naming_keywords(value)
        return globals().setdefault(name, value)

    def __dir__() -> list[str]:
        return __all__

"""What the families with Mamba 2 layers share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.mamba2 import Mamba2
from ...common.fields import Fields, number
from ...tensors.dtypes import F32, largest
from .draft import Draft


class TimeStepLimit:
    def read(self, fields: Fields, draft: Draft) -> None:
        draft["mamba.least_step"], draft["mamba.most_step"] = fields.get("time_step_limit", _bounds, (None, None))

    def write(self, config: Config) -> Mapping[str, Any]:
        mamba = config.first(Mamba2)
        if not mamba.least_step and mamba.most_step is None:
            return {}
        return {"time_step_limit": [mamba.least_step, mamba.most_step or _NO_LIMIT]}


_NO_LIMIT = {"__float__": "Infinity"}
"""How transformers 5 spells what JSON has no number for."""


def _bounds(value: Any) -> tuple[float, float | None]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("two numbers")
    is_unlimited = value[1] in (math.inf, _NO_LIMIT) or number(value[1]) > largest(F32)  # NVIDIA writes 1e308.
    return number(value[0]), None if is_unlimited else number(value[1])


def mamba_modules(stem: str) -> dict[str, str]:
    """For a naming: transformers' names within a Mamba 2 module that is called `stem`."""
    names = {"in": "in_proj", "conv": "conv1d", "gated_norm": "norm", "out": "out_proj"}
    names |= {"step.bias": "dt_bias", "decay.weight": "A_log", "skip.weight": "D"}
    return {f"mamba.{module}": f"{stem}.{name}" for module, name in names.items()}

"""How a model starts and ends its text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Generation:
    bos_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    """Every id that ends generation. The first is the one to use where a target takes only one."""
    pad_id: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Sampling defaults, under the keys of Hugging Face's generation_config.json."""

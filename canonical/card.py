"""What is known about a model besides what it computes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Card:
    """The facts of a model card. Those that are not known are empty."""

    name: str = ""
    licence: str = ""
    """Its identifier, such as apache-2.0."""
    licence_name: str = ""
    licence_link: str = ""
    base_models: tuple[str, ...] = ()
    """Each is a name, or organisation/name."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Those of the export, from --label."""

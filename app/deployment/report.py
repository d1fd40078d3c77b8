"""What `plan` returns. These fields are the keys of its JSON."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Deployment:
    route: str
    """"pytorch" or "engine"."""
    tp: int
    pp: int
    scheme: str
    """What the weights are served in: "16 bits", or the schemes of quantisation."""
    file_bytes: int
    """The weights in the export: in the fullest rank's file, or in all files of a Hugging Face folder."""
    weight_bytes: int
    """On the fullest GPU, as are the next three."""
    overhead_bytes: int
    """The activations and the runtime's own memory."""
    cache_bytes_per_token: int
    """While no window is full."""
    cache_bytes_per_sequence: int
    """For the whole context, the state of recurrent layers included."""
    tokens: int
    """How many the cache has room for, in sequences as long as the context or else in one shorter one."""
    fits: bool
    """Whether it has room for the whole batch."""
    estimates: tuple[str, ...]
    """The names of the fields that are estimates."""
    caveats: tuple[str, ...]
    commands: tuple[str, ...]


@dataclass(frozen=True)
class DeploymentPlan:
    source: str | None
    gpus: str
    gpu_bytes: int
    context: int
    batch: int
    deployments: tuple[Deployment, ...]
    """The most faithful first."""
    recommended: Deployment | None
    advice: tuple[str, ...]
    """Why a route is missing, and if nothing fits, the least that would."""
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

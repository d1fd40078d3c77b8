"""The flags of `export opennmt`."""

from __future__ import annotations

from dataclasses import dataclass

from ...common.errors import InputError
from ...common.fields import count
from ..base import Options, option


@dataclass(frozen=True)
class OpenNmtOptions(Options):
    format: str | None = option(
        None,
        "Keep the weights in the .pt, or in safetensors files beside it. Default: pytorch, unless --shards is given.",
        choices=("pytorch", "safetensors"),
    )
    shards: int | None = option(None, "How many safetensors files. Default: 1.", kind=count)

    def __post_init__(self) -> None:
        if self.format == "pytorch" and (self.shards or 1) > 1:
            raise InputError(f"--format pytorch is one file. For --shards {self.shards}, use --format safetensors.")

    @property
    def file_format(self) -> str:
        return self.format or ("safetensors" if self.shards else "pytorch")

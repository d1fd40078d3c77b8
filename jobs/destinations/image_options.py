"""What kind of image an export to a registry becomes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...common.errors import InputError

FORMATS = ("image", "modelpack")


@dataclass(frozen=True)
class ImageOptions:
    format: str | None = None
    base: str | None = None
    """The address of an image to put the layers on."""
    platform: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InputError(f"--oci-format must be {' or '.join(FORMATS)}, not {self.format}.")
        if self.format == "modelpack" and (self.base or self.platform):
            raise InputError("A ModelPack has no base image and no platform. Leave out --oci-base and --oci-platform.")
        if self.platform is not None and not re.fullmatch(r"[a-z]+/[a-z0-9]+", str(self.platform)):
            raise InputError(f"--oci-platform must be like linux/arm64, not {self.platform}.")

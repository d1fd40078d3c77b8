"""An export that has been opened for verification."""

from __future__ import annotations

from dataclasses import dataclass

from ..canonical.model import DecoderModel, Model
from ..runtime_formats.manifest import Manifest
from ..storage.location import Location


@dataclass(frozen=True)
class Export:
    location: Location
    model: Model
    """What the consumer computes, with each tensor in the type that its file has."""
    later_rounding: tuple[str, ...] = ()
    """What the consumer will round, beyond the stored values. Each is reported as not checked."""
    why_values_differ: str | None = None
    """Set if the values differ from the source's by design, so that they cannot be compared."""
    had_imatrix: bool = False
    """Whether it says that llama-quantize had an importance matrix."""
    manifest: Manifest | None = None
    rounding: str | None = None
    """The method that the user says chose its codes."""

    @property
    def decoder(self) -> DecoderModel:
        """`model`, for a check that needs its arithmetic."""
        return self.model.as_decoder()

    @property
    def is_recorded_as_kept(self) -> bool:
        """Whether its manifest says that the source's codes and scales were to be copied."""
        return self.manifest is not None and self.manifest.job.options.get("quant") == "keep"

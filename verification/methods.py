"""Which method rounded each tensor of an export, and so which rule it is held to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..canonical.model import DecoderModel
from ..quantization.checksum import checksum_key
from ..quantization.grid import Grid
from ..quantization.packing.ggml import BY_GRID
from ..quantization.statistics import HEAD
from ..runtime_formats.checks import AGAIN
from .export import Export
from .rounding_rules import CHECKSUMMED, GPTQ, NEAREST, REFITTED, RULES, SEARCH, WEIGHTED, Rule


def stated_method(export: Export) -> str | None:
    """That of --rounding, or else the manifest's. Releases that recorded none rounded to nearest."""
    if export.rounding or export.manifest is None:
        return export.rounding
    recorded = export.manifest.job.options.get("rounding")
    return recorded if recorded in tuple(RULES) else "nearest"


def rule_for(export: Export, name: str, grid: Grid) -> Rule:
    """Where no method is stated, that which tools use without data: nearest for 8 bits, and else a search."""
    method = stated_method(export)
    if method == "gptq" and gptq_key(export, name):
        return CHECKSUMMED
    if method == "gptq" and not gptq_checksums(export):
        return GPTQ
    if method == "nearest" or (method is None and grid.codes.bits >= 8):
        return NEAREST
    if not export.had_imatrix:
        return SEARCH
    is_old_type = grid in BY_GRID and grid.codes.is_integer and not isinstance(grid.scales, Grid)
    return REFITTED if is_old_type else WEIGHTED


def gptq_checksums(export: Export) -> Mapping[str, str]:
    """They also tell which matrices GPTQ rounded. The others of such an export were searched."""
    return export.manifest.gptq_checksums if export.manifest else {}


def gptq_key(export: Export, name: str) -> str | None:
    """That of the checksum which covers a canonical tensor, if one does."""
    is_head = name == "embed.weight" and isinstance(export.model, DecoderModel) and export.model.config.head.tied
    module = checksum_key([HEAD if is_head else name])
    return next((key for key in gptq_checksums(export) if module in key.split("+")), None)


def checksum_faults(export: Export, checksums: Mapping[str, int]) -> Iterator[str]:
    """`checksums` has that of each tensor which was judged as GPTQ's."""
    sums = dict.fromkeys(gptq_checksums(export), 0)
    for name, checksum in checksums.items():
        if key := gptq_key(export, name):
            sums[key] += checksum
    for key, recorded in gptq_checksums(export).items():
        if (found := f"{sums[key] % 2**32:08x}") != recorded:
            yield (
                f"{export.location} does not hold the values that GPTQ chose for {key}: their checksum is {found}, "
                f"not {recorded}. {AGAIN}"
            )

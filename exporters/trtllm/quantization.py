"""How a checkpoint is quantised: what its config says, what sizes that takes, and what the user should know."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...common.coded import Coded
from ..schemes import UNCALIBRATED_CACHE, gpu_note
from .mapping import Mapping

ALGORITHMS = {
    "fp8": "FP8_PER_CHANNEL_PER_TOKEN",
    "fp8-static": "FP8",
    "nvfp4": "NVFP4",
    "int4-group": "W4A16_AWQ",
    "int8-wo": "W8A16",
    "int4-wo": "W4A16",
}
BY_BUILDER = ("int8-wo", "int4-wo")
GROUP_SIZES = (128, 64)
_TILE = 64
_NEVER_QUANTISED = "*lm_head *router *vocab_embedding *position_embedding *block_embedding *shared_expert_gate"
"""The builder's own list, which `exclude_modules` replaces."""


@dataclass(frozen=True)
class Quantization:
    scheme: str | None = None
    kv_cache: str | None = None
    group: int = GROUP_SIZES[0]
    """The inputs that share a scale, in int4-group."""
    is_kept: bool = False
    """Whether the codes and scales are the source's."""
    has_zeros: bool = False
    excluded: tuple[str, ...] = ()
    """The builder's names of the layers' modules that stay in floats."""

    @property
    def is_stored(self) -> bool:
        """Whether the files hold codes."""
        return self.scheme not in (None, *BY_BUILDER)

    def keys(self) -> dict[str, Any]:
        """The fewest keys: they differ between releases, and an unknown one is an error."""
        keys: dict[str, Any] = {
            "quant_algo": ALGORITHMS[self.scheme] if self.scheme else None,
            "kv_cache_quant_algo": self.kv_cache and self.kv_cache.upper(),
        }
        if self.scheme == "int4-group":
            keys |= {"group_size": self.group, "has_zero_point": self.has_zeros, "pre_quant_scale": True}
        if self.scheme == "nvfp4":
            keys["group_size"] = 16
        if self.excluded:
            keys["exclude_modules"] = [*_NEVER_QUANTISED.split(), *self.excluded]
        return keys

    def faults(self, config: Config, mapping: Mapping) -> Iterator[str]:
        """The integer kernels work in tiles. For other sizes the loader expects a padding that nothing produces."""
        if self.scheme in (None, "fp8", "fp8-static"):
            return
        attention, experts, tp = config.layers[0].attention, config.layers[0].experts, mapping.tp
        tile = {"int4-group": self.group, "nvfp4": 16}.get(self.scheme or "", _TILE)
        is_tiled = self.scheme != "nvfp4"
        qkv_rows = (attention.heads + 2 * max(attention.kv_heads, tp)) * attention.head_dim
        for what, size, ranks in (
            ("the hidden size", config.hidden_size, tp if is_tiled else 1),
            ("the rows of attention.qkv", qkv_rows if is_tiled else 0, tp),
            ("the columns of attention.dense", attention.heads * attention.head_dim, tp),
            ("the width of mlp.fc and mlp.proj", config.layers[0].mlp.width, mapping.moe_tp),
            ("the width of the shared expert", experts.shared.width if experts and experts.shared else 0, tp),
        ):
            if size % (tile * ranks):
                asked = f"Keeping the source's {self.scheme}" if self.is_kept else f"--quant {self.scheme}"
                yield f"{asked} needs {what} ({size}) to be a multiple of {tile} x {ranks} ranks"

    def caveats(self, has_kv_scales: bool) -> Iterator[str]:
        if self.scheme == "int4-group" and not self.is_kept:
            yield Coded(
                "int4-not-calibrated",
                "--quant int4-group is not calibrated: it has AWQ's layout but plain rounding, which loses more "
                "accuracy than AWQ. `weightcast verify` reports the cost.",
            )
        if self.kv_cache and not has_kv_scales:
            yield UNCALIBRATED_CACHE

    def notes(self) -> Iterator[str]:
        if self.scheme in BY_BUILDER:
            yield (
                f"With --quant {self.scheme} the weights are stored unquantised: trtllm-build quantises them for its "
                "own GPU. The engine is smaller; this checkpoint is not."
            )
        if self.scheme:
            yield gpu_note(self.scheme, "trtllm")

"""How a checkpoint is quantised: what its config says, what sizes that takes, and what the user should know."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...quantization.grid import FP4, FP8
from ...quantization.schemes import Scheme
from ..serving.cells import cell, gpu_notes
from .mapping import Mapping

GROUP_SIZES = (128, 64)
_TILE = 64
_NEVER_QUANTISED = "*lm_head *router *vocab_embedding *position_embedding *block_embedding *shared_expert_gate"
"""The builder's own list, which `exclude_modules` replaces."""


@dataclass(frozen=True)
class RankQuantization:
    scheme: Scheme | None = None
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
        return self.scheme is not None and not self.scheme.by_builder

    @property
    def is_fp8_by_row(self) -> bool:
        return self.scheme is not None and self.is_stored and self.scheme.weights.is_per_row

    @property
    def is_int4_in_groups(self) -> bool:
        return self.scheme is not None and self.is_stored and self.scheme.weights.codes.is_integer

    @property
    def is_fp4(self) -> bool:
        return self.scheme is not None and self.scheme.weights.codes == FP4

    def keys(self) -> dict[str, Any]:
        """The fewest keys: they differ between releases, and an unknown one is an error."""
        keys: dict[str, Any] = {
            "quant_algo": self.scheme and self.scheme.algorithm,
            "kv_cache_quant_algo": self.kv_cache and self.kv_cache.upper(),
        }
        if self.is_int4_in_groups:
            keys |= {"group_size": self.group, "has_zero_point": self.has_zeros, "pre_quant_scale": True}
        if self.is_fp4:
            keys["group_size"] = 16
        if self.excluded:
            keys["exclude_modules"] = [*_NEVER_QUANTISED.split(), *self.excluded]
        return keys

    def faults(self, config: Config, mapping: Mapping) -> Iterator[str]:
        """The integer kernels work in tiles. For other sizes the loader expects a padding that nothing produces."""
        if self.scheme is None or self.scheme.weights.codes == FP8:
            return
        attention, experts, tp = config.layers[0].attention, config.layers[0].experts, mapping.tp
        tile = self.group if self.is_int4_in_groups else self.scheme.weights.columns or _TILE
        is_tiled = not self.is_fp4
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

    def notes(self) -> Iterator[str]:
        if self.scheme and self.scheme.by_builder:
            yield (
                f"With --quant {self.scheme} the weights are stored unquantised: trtllm-build quantises them for its "
                "own GPU. The engine is smaller; this checkpoint is not."
            )
        if self.scheme:
            yield from gpu_notes(cell("trtllm-build", self.scheme.name))

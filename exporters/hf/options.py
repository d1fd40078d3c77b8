"""The options of `export hf`."""

from __future__ import annotations

from dataclasses import dataclass

from ...common.fields import byte_count
from ...quantization.schemes import offered_by
from ..base import engine_option, option
from ..schemes import AUTO, BudgetOptions, QuantOptions, quant_option
from ..serving.cells import engines_for


@dataclass(frozen=True)
class HfOptions(QuantOptions, BudgetOptions):
    engine: str | None = engine_option(engines_for("hf"))
    max_shard_size: int = option(
        5 * 10**9, "The most weights in one file, such as 500MB. Default: 5GB.", kind=byte_count
    )
    quant: str | None = quant_option(
        "Keep a quantised source's codes, dequantise them, or round them. fp8-static, nvfp4 and auto need data.",
        ("keep", "none", *offered_by("hf"), AUTO),
    )

"""Where a quantised checkpoint's raw tensors become plain ones, before its family sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.model import Model
from ...families import Family
from ...tensors.tensor import Tensor
from ..common.assemble import best_naming
from ..common.checks import Zero
from ..quantized import Dequantized
from .tensors import assemble_hf

_SPARE_BIAS = "is not zero, but the config has no place for it. Correct the config with --set KEY=VALUE."
"""Early GPTQ tools gave every module a bias, of zeros where the model has none."""


def assemble_dequantized(family: Family, config: Config, found: Dequantized, where: str) -> Model:
    """As `assemble_hf`. The model keeps the dtype of its embedding, which quantisers leave as it was trained."""
    tensors = found.plain | found.scaled | found.unpacked
    spare = _fit_unpacked(family, config, tensors, found.unpacked) if found.unpacked else []
    model = assemble_hf(family, config, tensors, where)
    return replace(
        model,
        warnings=(*model.warnings, *found.warnings),
        checks=(*model.checks, *(Zero(bias, _SPARE_BIAS) for bias in spare)),
        source_dtype=model["embed.weight"].dtype if found.scaled or found.unpacked else None,
    )


def _fit_unpacked(
    family: Family, config: Config, tensors: dict[str, Tensor], unpacked: Mapping[str, Tensor]
) -> list[Tensor]:
    """Turn the weights that the family stores as [in, out], and remove and return the biases that it lacks."""
    slots = best_naming(family.namings, config, tensors).slots
    tensors.update((name, tensor.T) for name, tensor in unpacked.items() if name in slots and slots[name].is_transposed)
    biases = (name.removesuffix("weight") + "bias" for name in unpacked)
    return [tensors.pop(name) for name in biases if name in tensors and name not in slots]

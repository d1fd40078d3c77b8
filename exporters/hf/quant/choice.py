"""Whether a quantised source stays so, and the model that is exported if it does not."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ....canonical.checkpoint import Checkpoint
from ....canonical.model import Model
from ....common.errors import InputError
from ....common.fields import Fields
from ....runtime_formats.quantized import Decoded, decode, is_quantized, undeclared
from ....runtime_formats.quantized.declaration import SIDE_FILES
from ....tensors.quantized import OnGrid
from ....tensors.quantized_views import quantized_under
from ....tensors.reading import ancestry
from ...base import Options

_DEQUANTISED_BY_DEFAULT = {"fp8", "fp8-block", "fp8-static", "gptq", "awq"}
"""In the families that `export hf` respells. Programs written before `keep` existed rely on getting floats."""


def quantized_checkpoint(model: Model) -> Checkpoint | None:
    """The quantised Hugging Face checkpoint that the model comes from, if any."""
    checkpoint = model.quantization.base or model.checkpoint
    return checkpoint if checkpoint and is_quantized(checkpoint.tensors) else None


def keeps(model: Model, options: Options) -> bool:
    quant, checkpoint = getattr(options, "quant", None), quantized_checkpoint(model)
    if quant == "keep":
        return bool(checkpoint) or any(isinstance(each, OnGrid) for each in ancestry(model.tensors.values()))
    if quant or not checkpoint:
        return False
    if not (checkpoint.reading and checkpoint.reading.is_respelled) or options.modalities == "all":
        return True
    return any(each.parts.scheme not in _DEQUANTISED_BY_DEFAULT for each in quantized_under(model.tensors.values()))


def decoded(model: Model, checkpoint: Checkpoint) -> Decoded:
    return decode(checkpoint.tensors, Fields(checkpoint.config, "The config"), model.folder, checkpoint.where)


def schemes_of(model: Model) -> set[str]:
    """Those that the model's weights are stored in. A scheme that weightcast cannot unpack is left out."""
    schemes = {each.parts.scheme for each in quantized_under(model.tensors.values())}
    if not schemes and (checkpoint := quantized_checkpoint(model)):  # By name, the tensors are still packed.
        with suppress(InputError):
            return {module.scheme for module in decoded(model, checkpoint).modules.values()}
    return schemes


def with_floats(model: Model, checkpoint: Checkpoint) -> Model:
    """The model with a checkpoint that holds no codes and declares none."""
    found = decoded(model, checkpoint)
    files = (*checkpoint.weight_files, *SIDE_FILES)
    plain = replace(checkpoint, config=undeclared(checkpoint.config), tensors=found.floats, weight_files=files)
    tensors = model.tensors if model.is_modelled else plain.tensors
    return replace(model, checkpoint=plain, tensors=tensors, warnings=(*model.warnings, *found.losses()))

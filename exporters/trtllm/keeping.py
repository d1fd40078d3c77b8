"""Whether a quantised source stays so when --quant does not say."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.model import DecoderModel
from ...common.errors import UnsupportedError
from ...common.fields import Fields
from ...runtime_formats.quantized import is_in_force
from . import kept
from .choices import choose
from .options import TrtllmOptions


def settled(model: DecoderModel, options: TrtllmOptions) -> TrtllmOptions:
    """The options with --quant keep, wherever TensorRT-LLM has a layer that takes every code as it is."""
    if options.quant or options.dtype == "fp32":
        return options
    keeping = replace(options, quant="keep")
    if model.layout == "trtllm":
        return options if kept.changed_matrices(model) else keeping
    checkpoint = model.checkpoint
    if checkpoint is None or not is_in_force(checkpoint.tensors, Fields(checkpoint.config, "The config")):
        return options
    try:
        adapted = choose(model, keeping).adapt(model)
        for check in kept.checks(model):
            check()
    except UnsupportedError:
        return options
    return options if kept.changed_matrices(adapted) else keeping

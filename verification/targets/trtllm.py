"""The verification rules of a TensorRT-LLM checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.model import DecoderModel, Model
from ...canonical.parts.attention import Attention
from ...canonical.parts.latent_attention import LatentAttention
from ...common.fields import text
from ...readers.trtllm.config import read_checkpoint_config
from ...readers.trtllm.model import CALIBRATED, read_as_stored
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor
from ..export import Export
from ..folds import USUAL_FOLDS, complete_norms
from ..rules import TargetRules
from ..shortfalls import Nearest, other_activation, window_not_stored

_QK_NORM_EPS = 1e-5


def _open(checkpoint: Location, source: Model | None) -> Export:
    model = read_as_stored(checkpoint)
    why = "calibration moves values by more than a rounding step" if CALIBRATED in model.warnings else None
    return Export(checkpoint, model, later_rounding=_later_rounding(checkpoint), why_values_differ=why)


def _later_rounding(checkpoint: Location) -> tuple[str, ...]:
    quantization = read_checkpoint_config(read_fields(checkpoint.folder / "config.json")).quantization
    rounded = {
        "the weights, which trtllm-build quantises": quantization.scheme in ("W8A16", "W4A16"),
        "the kv cache to int8": quantization.kv_cache == "INT8",
    }
    return tuple(f"The cost of rounding {what}." for what, applies in rounded.items() if applies)


def _logits_dtype(export: Export, source: Model | None) -> Iterator[str]:
    fields = read_fields(export.location.folder / "config.json")
    if (dtype := fields.get("logits_dtype", text, "float32")) not in ("float32", "float16"):
        yield f"{fields.origin}: logits_dtype is {dtype}, but the decoder takes only float32 and float16."


def _calibrated_signs(export: Export, source: Model | None) -> Iterator[str]:
    """Calibration scales rows and columns by positive factors. So signs can be compared where values cannot."""
    if source is None or not export.why_values_differ:
        return
    for spec in export.decoder.config.tensors():
        stored, original = export.model[spec.name], source.tensors.get(spec.name)
        if spec.is_layer_matrix and original and original.shape == spec.shape and not _same_signs(stored, original):
            yield f"{spec.name} differs from the source's by more than calibration can explain: it has lost its signs."


def _same_signs(stored: Tensor, original: Tensor) -> bool:
    """Rounding to 4 bits turns many values to zero, but leaves some in every run of 128 and turns none over."""
    for row, ours in stored.blocks(F32):
        theirs = original[row : row + len(ours)].numpy(F32)
        starts = np.arange(0, ours.shape[1], 128)
        agreement = np.sign(ours) * np.sign(theirs)
        kept, turned, total = (
            np.add.reduceat(each.sum(0), starts) for each in (agreement > 0, agreement < 0, theirs != 0)
        )
        if (kept < total / 20).any() or (turned > total / 5).any():
            return False
    return True


def _fixed_epsilon(source: DecoderModel, stored: Config) -> Nearest | None:
    """The reader gives these norms the epsilon that their family has."""
    latent, attention = source.config.find(LatentAttention), source.config.find(Attention)
    norm = attention.qk_norm if attention else None
    if latent and latent.norm.eps != stored.wiring.norm.eps:
        what, used = "the latents", stored.wiring.norm.eps
    elif norm and norm.kind == "rms" and norm.eps != _QK_NORM_EPS:
        what, used = "q and k", _QK_NORM_EPS
    else:
        return None
    return Nearest(source, f"TensorRT-LLM's norms on {what} use an epsilon of {used}, which the logits here leave out.")


def _fold_attention_scale(model: DecoderModel, stored: Config) -> DecoderModel:
    is_folded = not any(attention.has_own_scale for attention in stored.find_all(Attention))
    return rewrite.fold_attention_scale(model) if is_folded else model


RULES = TargetRules(
    open_as_stored=_open,
    file_checks=(_logits_dtype, _calibrated_signs),
    shortfalls=(other_activation("trtllm", lacking="gelu-erf", instead="gelu-tanh"), window_not_stored, _fixed_epsilon),
    folds=(*USUAL_FOLDS, complete_norms, _fold_attention_scale),
)

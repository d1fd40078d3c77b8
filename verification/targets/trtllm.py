"""The verification rules of a TensorRT-LLM checkpoint."""

from __future__ import annotations

from ...canonical.config import Config
from ...canonical.model import Model
from ...canonical.parts.attention import Attention
from ...readers.trtllm.config import read_checkpoint_config
from ...readers.trtllm.model import CALIBRATED, read_as_stored
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ..export import Export
from ..rules import TargetRules
from ..shortfalls import Nearest, other_activation, window_not_stored

_QK_NORM_EPS = 1e-5


def _open(checkpoint: Location, source: Model | None) -> Export:
    model = read_as_stored(checkpoint)
    why = "calibration moves values by more than a rounding step" if CALIBRATED in model.warnings else None
    return Export(checkpoint, model, later_rounding=_later_rounding(checkpoint), why_values_differ=why)


def _later_rounding(checkpoint: Location) -> tuple[str, ...]:
    quantization = read_checkpoint_config(read_fields(checkpoint.folder / "config.json")).quantization
    scheme = quantization.scheme or ""
    rounded = {
        "the weights, which trtllm-build quantises": scheme in ("W8A16", "W4A16"),
        "activations to fp8": scheme.startswith("FP8"),
        "the kv cache": quantization.kv_cache,
    }
    return tuple(f"The cost of rounding {what}." for what, applies in rounded.items() if applies)


def _fixed_qk_norm_epsilon(source: Model, stored: Config) -> Nearest | None:
    norms = (attention.qk_norm for attention in source.config.find_all(Attention))
    if not any(norm and norm.eps != _QK_NORM_EPS for norm in norms):
        return None
    note = f"TensorRT-LLM's norms on q and k use an epsilon of {_QK_NORM_EPS}, which the logits here leave out."
    return Nearest(source, note)


RULES = TargetRules(
    open_as_stored=_open,
    shortfalls=(
        other_activation("trtllm", lacking="gelu-erf", instead="gelu-tanh"),
        window_not_stored,
        _fixed_qk_norm_epsilon,
    ),
)

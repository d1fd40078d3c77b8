"""What the targets with quantised layers share: their options, and the scales of the kv cache."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..canonical.config import Config
from ..canonical.model import ByNameModel, DecoderModel, Model
from ..canonical.parts.attention import Attention
from ..canonical.parts.tensor_spec import TensorSpec
from ..common.coded import Coded
from ..common.errors import InputError, UnsupportedError
from ..common.fields import byte_count, count, list_of, text
from ..common.texts import BUILTIN, text_source
from ..quantization.schemes import FP8_TENSOR, METHODS, SCHEMES, Scheme
from ..quantization.statistics import HEAD
from ..tensors.tensor import Tensor
from .base import Options, option

_FOR_4_BITS = f"For 4 bits by GPTQ, use --quant int4-group --calibrate {BUILTIN}"
_FOR_8_BITS = "For 8 bits, use --quant fp8"
_OF_OTHER_TOOLS = {
    **dict.fromkeys(("awq", "int4-awq", "w4a16-awq", "w4a8-awq", "gptq", "int4-gptq", "w4a16-gptq"), _FOR_4_BITS),
    **dict.fromkeys(("smoothquant", "sq", "int8-sq", "w8a8", "w8a8-sq", "int8-gptq", "w8a16-gptq"), _FOR_8_BITS),
}
_OTHER_NAMES = {"fp4": "nvfp4", "nvfp4a16": "nvfp4-wo", "w4a16": "int4-group", "fp8-per-tensor": "fp8-static"}
AUTO = "auto"
UNSCALED_CACHE = Coded(
    "kv-cache-not-calibrated",
    "--kv-cache fp8 is not calibrated: its scale is 1, so keys and values beyond 448 are clipped.",
)
"""For a model that is known by name, whose cache no hook sees."""
UNCALIBRATED_CACHE = Coded(UNSCALED_CACHE.code, f"{UNSCALED_CACHE} --calibrate FILE measures it.")


def quant_option(help: str, names: Sequence[str]) -> Any:
    """Declare `--quant` for a target that offers these values. It knows what other tools call them."""

    def parse(value: object) -> str:
        spelled = str(value).lower().replace("_", "-")
        if advice := _OF_OTHER_TOOLS.get(spelled):
            raise UnsupportedError(
                f"--quant {value} is a method of other tools, whose result --quant keep carries over. {advice}. "
                f"weightcast writes {', '.join(names)}."
            )
        if (name := _OTHER_NAMES.get(spelled, spelled)) not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return name

    return option(None, help, kind=parse, choices=names)


def _calibration_text(value: Any) -> str | tuple[Any, ...]:
    source = text_source(value, "--calibrate")
    return os.path.abspath(source) if isinstance(source, str) and value != BUILTIN else source


def _file_address(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not (address := os.fspath(value)):
        raise ValueError("a file")
    return address if "://" in address else os.path.abspath(os.path.expanduser(address))


@dataclass(frozen=True)
class RoundingOptions(Options):
    """A target declares `quant` again, with its own schemes."""

    quant: str | None = None
    rounding: str | None = option(
        None,
        "How --quant chooses codes. Default: gptq with --calibrate, else search; 8 bits: nearest.",
        choices=METHODS,
    )
    quant_exclude: tuple[str, ...] = option(
        (), "Leave the modules that match this pattern in floats too.", kind=list_of(text)
    )
    calibrate: str | tuple[Any, ...] | None = option(
        None, "Run the model on this text, on JSON with `text` or `messages`, or on `builtin`.", kind=_calibration_text
    )
    calibrate_tokens: int = option(16384, "The most tokens to calibrate on. Default: 16384.", kind=count)
    imatrix: str | None = option(
        None, "Search with llama.cpp's importance matrix, in place of --calibrate.", kind=_file_address
    )
    save_imatrix: str | None = option(
        None, "Also write what --calibrate measures as an importance matrix for llama.cpp.", kind=_file_address
    )
    device: str | None = option(
        None, "Where --calibrate runs. cuda needs torch. Default: cpu.", choices=("cpu", "cuda")
    )

    @property
    def rounds_to(self) -> Scheme | None:
        """The scheme that is asked for by name."""
        return SCHEMES.get(self.quant or "")

    @property
    def rounds(self) -> bool:
        """Whether --quant asks weightcast for new codes, in one scheme or in a mix."""
        return self.quant not in (None, "keep", "none") and not (self.rounds_to and self.rounds_to.by_builder)

    def method(self, scheme: Scheme | None = None) -> str:
        """The rounding of the matrices in `scheme`. Without one, that which the manifest records for the export."""
        if self.rounding:
            return self.rounding
        scheme = scheme or self.rounds_to
        if scheme and scheme.weights.codes.bits >= 8:
            return "nearest"
        return "gptq" if self.calibrate else "search"

    @property
    def uses_data(self) -> bool:
        """Whether anything would read what --calibrate measures."""
        return self._searches or self.save_imatrix is not None

    @property
    def _searches(self) -> bool:
        return self.rounds and self.method() != "nearest"

    def refuse_contradictions(self, model: Model) -> None:
        if isinstance(model, ByNameModel) and (self.rounding == "gptq" or self.device or self.save_imatrix):
            raise model.refusal()
        if self.rounding and not self.rounds:
            raise InputError("--rounding goes with a --quant that weightcast rounds to. Add one, or leave it out.")
        if self.rounding == "gptq" and not self.calibrate:
            raise InputError("--rounding gptq needs data. Add --calibrate builtin or a file, or use --rounding search.")
        if self.calibrate and not self.uses_data:
            way_out = "Use --rounding gptq" if self.rounds else "Add a --quant of 4 bits"
            raise InputError(f"Nothing in this export uses what --calibrate measures. {way_out}, or leave it out.")
        self._refuse_unused_imatrix()
        if self.device and not self.calibrate:
            raise InputError("--device says where --calibrate runs. Add --calibrate builtin, or leave it out.")
        if self.quant_exclude and not (self.rounds or self.rounds_to):
            raise InputError("--quant-exclude goes with a --quant that rounds the weights. Add one, or leave it out.")

    def _refuse_unused_imatrix(self) -> None:
        if self.save_imatrix and not self.calibrate:
            raise InputError("--save-imatrix writes what --calibrate measures. Add --calibrate builtin or a file.")
        if self.imatrix and self.calibrate:
            raise InputError("--calibrate measures all that --imatrix holds, and more. Leave --imatrix out.")
        if self.imatrix and not self._searches:
            way_out = "Use --rounding search" if self.rounds else "Add a --quant that rounds the weights"
            raise InputError(f"Nothing in this export uses --imatrix. {way_out}, or leave it out.")


@dataclass(frozen=True)
class BudgetOptions(RoundingOptions):
    """Those of the targets that can mix schemes, and so offer `--quant auto`."""

    max_size: int | None = option(None, "For --quant auto: the most that the output may take.", kind=byte_count)

    def refuse_contradictions(self, model: Model) -> None:
        if self.max_size and self.quant != AUTO:
            raise InputError("--max-size is the budget of --quant auto. Use that, or leave it out.")
        super().refuse_contradictions(model)


@dataclass(frozen=True)
class QuantOptions(RoundingOptions):
    """Those of the targets for GPU servers, which may round activations and the kv cache too."""

    kv_cache: str | None = option(None, "Quantise the kv cache.", choices=("fp8",))

    @property
    def _needs_ranges(self) -> bool:
        return self.quant == AUTO or (self.rounds_to is not None and self.rounds_to.needs_data)

    @property
    def uses_data(self) -> bool:
        return super().uses_data or self._needs_ranges or self.kv_cache is not None

    def refuse_contradictions(self, model: Model) -> None:
        if self.quant == AUTO and isinstance(model, ByNameModel):
            raise UnsupportedError(
                f"{model.refusal()} Name one scheme instead of {AUTO}, such as --quant nvfp4: --calibrate then runs "
                "the model in transformers, if that has its class."
            )
        if self._needs_ranges and not model.quantization.measurements.ranges:
            raise InputError(
                f"--quant {self.quant} needs the ranges of activations, which only calibration on data gives. "
                "Add --calibrate builtin or a file of typical text, or use `export hf --quant fp8`, which needs none."
            )
        super().refuse_contradictions(model)


def input_names(specs: Sequence[TensorSpec], config: Config) -> list[str]:
    """For `Linear.inputs`. A table that is only looked up has none, but a tied embedding is the head too."""
    if specs[0].role == "embedding":
        return [HEAD] if specs[0].module == "embed" and config.head.tied else []
    return [spec.name for spec in specs]


def kv_scales(model: DecoderModel) -> Mapping[int, tuple[Tensor, Tensor]]:
    """By layer, the scales of keys and values in an fp8 cache: those measured, or else the source's own."""
    measurements = model.quantization.measurements
    if measurements.ranges is None:
        return model.quantization.kv_scales
    from ..quantization.algorithms.nearest import tensor_scale

    scales = {}
    for index, layer in enumerate(model.config.layers):
        if any(isinstance(each.op, Attention) and each.op.kv_layer is None for each in layer.sublayers):
            keys, values = (measurements.peak([f"layers.{index}.{Attention.NAME}.{part}"]) for part in "kv")
            scales[index] = tensor_scale(keys, FP8_TENSOR), tensor_scale(values, FP8_TENSOR)
    return scales

"""The ways to serve a model on some GPUs: by an engine or by TensorRT-LLM's PyTorch backend, split and quantised."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ...canonical.model import ByNameModel, Model
from ...common.arithmetic import ceil_div
from ...common.errors import InputError, UnsupportedError
from ...exporters.base import AnyExporter
from ...exporters.hf.pytorch_backend import class_of, kv_heads_as_loaded, served_windows
from ...exporters.server_options import windows
from ...exporters.serving.cells import cell
from ...exporters.trtllm.mapping import Mapping, divisors
from ...exporters.trtllm.serving import plugin_faults
from ...quantization.schemes import SCHEMES, UNNAMED, Scheme
from ...quantization.statistics import Measurements
from ...tensors.dtypes import F32
from .. import registry
from ..planning import parse_options
from ..weight_summary import summarize
from .gpus import Gpus
from .sizes import Sizes
from .weights import Folder, folder_of, ranks_of

RouteName = Literal["pytorch", "engine"]
TARGETS: dict[RouteName, str] = {"pytorch": "hf", "engine": "trtllm"}


@dataclass(frozen=True)
class Route:
    name: RouteName
    tp: int
    pp: int
    flags: dict[str, Any]
    """The options of the export."""
    schemes: tuple[Scheme, ...]
    """Those that the weights are served in. It is empty for 16 bits."""
    file_bytes: int
    """The weights in the fullest rank's file, or in all files of a Hugging Face folder."""
    stage_bytes: list[int]
    """The weights on each GPU, by pipeline stage."""
    is_exact: bool
    caveats: tuple[str, ...]
    """What the export warns of."""
    windows: Sequence[int]
    """Those that the server is given."""
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """That of a Hugging Face folder."""
    is_calibrated: bool = False
    """Whether the export is to be given --calibrate."""

    @property
    def needs_data(self) -> bool:
        return self.flags.get("quant") != "keep" and any(scheme.needs_data for scheme in self.schemes)


class Routes:
    """Tries every split and scheme on the exporters themselves, and keeps the first reason why a route has none."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        # Sizes depend neither on the tokenizer nor on what calibration measures.
        # The dtype is stated, since a plan of a few layers might find another.
        quantization = replace(model.quantization, measurements=Measurements(ranges=dict))
        self._model = replace(model, tokenizer=None, quantization=quantization, source_dtype=model.dtype)
        self._sizes = sizes
        self._can_calibrate = model.tokenizer is not None
        self.about_calibration: str | None = None
        """For a model that is known by name: what calibrating it takes, or why that cannot be done."""
        if self._can_calibrate and isinstance(model, ByNameModel):
            self._can_calibrate, self.about_calibration = _calibration_by_name(model)
        stored, _, _remark = (summarize(model).quantization or "").partition(" (")
        self._own_schemes = tuple(
            SCHEMES.get(name) or replace(UNNAMED, name=name) for name in stored.split(", ") if name
        )
        self._folders: dict[str | None, Folder | InputError] = {}
        self.refusals: dict[RouteName, str] = {}
        self.not_kept: dict[RouteName, str] = {}
        """Why a route has no row with the codes of a quantised source."""

    def on(self, gpus: Gpus) -> list[Route]:
        """Each route on all of the GPUs, or on as many of them as it can be split over."""
        found: list[Route] = []
        for name in TARGETS:
            counts = (list(self._tried(name, gpus, count)) for count in range(gpus.count, 0, -1))
            found += next(filter(None, counts), [])
        return found

    def _tried(self, name: RouteName, gpus: Gpus, count: int) -> Iterator[Route]:
        exporter = registry.exporter(TARGETS[name])
        make = self._engine if name == "engine" else self._pytorch
        found: set[tuple[tuple[Scheme, ...], int]] = set()
        for flags, schemes in self._schemes(exporter):
            reasons = []
            for tp in reversed(divisors(count)):
                try:
                    if (schemes, tp) not in found:  # What can be kept is not rounded anew.
                        route = make(exporter, flags, schemes, gpus, tp, count // tp)
                        found.add((route.schemes, tp))
                        yield replace(route, is_calibrated=self._can_calibrate and _gains_by_data(flags))
                except InputError as error:
                    reasons.append(str(error))
                    self.refusals.setdefault(name, str(error))
            if flags.get("quant") == "keep" and not found:
                self.not_kept[name] = reasons[0]
            elif flags.get("quant") == "keep":
                self.not_kept.pop(name, None)

    def _schemes(self, exporter: AnyExporter) -> Iterator[tuple[dict[str, Any], tuple[Scheme, ...]]]:
        """The source's own form, unless that would round an adapter away; then 16 bits; then the target's schemes."""
        dtype = {"dtype": "bf16"} if self._model.dtype == F32 else {}
        is_quantised = bool(self._own_schemes or self._model.quantization.base)
        if self._own_schemes and not self._model.origin.loras:
            yield {"quant": "keep"}, self._own_schemes
        yield dtype | ({"quant": "none"} if is_quantised else {}), ()
        quant = next(field for field in dataclasses.fields(exporter.options) if field.name == "quant")
        for name in (name for name in quant.metadata["choices"] if name in SCHEMES):
            if self._can_calibrate or not SCHEMES[name].needs_data:
                yield dtype | {"quant": name}, (SCHEMES[name],)

    def _judged(self, exporter: AnyExporter, options: Any) -> tuple[Model, list[str]]:
        """The model as the target sees it, and the warnings that the target adds before it plans."""
        model = exporter.prepare(exporter.narrow(self._model), options)
        added = [warning for warning in model.warnings if warning not in self._model.warnings]
        return model, [*added, *exporter.judge(model, options)]

    def _engine(
        self, exporter: AnyExporter, flags: dict[str, Any], schemes: tuple[Scheme, ...], gpus: Gpus, tp: int, pp: int
    ) -> Route:
        _refuse_without_kernels("trtllm-build", [scheme.name for scheme in schemes], gpus)
        flags = {"tp": tp, "pp": pp, **flags}
        options = parse_options(exporter, flags)
        prepared, warnings = self._judged(exporter, options)
        model = prepared.as_decoder()
        for fault in plugin_faults(model.config):
            raise UnsupportedError(fault)
        ranks = ranks_of(model, exporter, options)
        stored = on_gpu = ranks.stage_bytes
        if rounded_later := next((scheme for scheme in schemes if scheme.by_builder), None):
            stages = Mapping(tp=1, pp=pp).stages(len(model.config.layers))
            saved_bits = 16 - rounded_later.weights.codes.bits
            saved = (self._sizes.matrix_parameters(stage) * saved_bits / 8 / tp for stage in stages)
            on_gpu = [int(size - less) for size, less in zip(stored, saved, strict=True)]
        caveats, is_exact = (*warnings, *ranks.warnings), rounded_later is None
        return Route("engine", tp, pp, flags, schemes, max(stored), on_gpu, is_exact, caveats, windows(model.config))

    def _pytorch(
        self, exporter: AnyExporter, flags: dict[str, Any], schemes: tuple[Scheme, ...], gpus: Gpus, tp: int, pp: int
    ) -> Route:
        """The backend splits a folder as it loads it, so what a GPU holds is an estimate."""
        flags = {"for": "trtllm", **flags}
        if flags.get("quant") != "keep":  # The scheme of kept codes shows only in their folder.
            _refuse_without_kernels("trtllm", [scheme.name for scheme in schemes], gpus)
        if (quant := flags.get("quant")) not in self._folders:
            try:
                self._folders[quant] = self._folder(exporter, flags)
            except InputError as error:
                self._folders[quant] = error
        if isinstance(folder := self._folders[quant], InputError):
            raise folder
        form, config = folder.form, folder.config
        _refuse_without_kernels("trtllm", [form.scheme], gpus)
        schemes = (SCHEMES[form.scheme],) if form.scheme in SCHEMES else schemes
        whole_kv_heads = cell("trtllm", form.scheme).row.whole_kv_heads or class_of(config) == "Phi3ForCausalLM"
        self._sizes.refuse_split(tp, pp, whole_kv_heads, form.group or 1)
        counted = kv_heads_as_loaded(config, form.scheme, self._sizes.kv_heads)
        if counted < min(tp, self._sizes.kv_heads):
            raise UnsupportedError(f"The backend splits this model in {form.scheme} by a tp of at most {counted}.")
        total, layers = folder.weight_bytes, self._sizes.layers
        shares = [ceil_div(total * len(stage), layers * tp) for stage in Mapping(tp=1, pp=pp).stages(layers)]
        caveats, sizes = tuple(folder.warnings), served_windows(self._model, config)
        return Route("pytorch", tp, pp, flags, schemes, total, shares, tp * pp == 1, caveats, sizes, config)

    def _folder(self, exporter: AnyExporter, flags: dict[str, Any]) -> Folder:
        options = parse_options(exporter, flags)
        model, warnings = self._judged(exporter, options)
        folder = folder_of(model, exporter, options)
        return folder._replace(warnings=[*warnings, *folder.warnings])


def _calibration_by_name(model: ByNameModel) -> tuple[bool, str]:
    """Whether transformers can calibrate it, and what to tell the user."""
    from ...calibration.by_name import CalibrationByName

    try:
        gigabytes = ceil_div(CalibrationByName(model, {}).least_memory, 10**9)
    except InputError as refusal:
        return False, f"Schemes that need --calibrate are not listed. {refusal}"
    return True, f"It is known by name only, so --calibrate loads all of it in transformers, in {gigabytes} GB."


def _gains_by_data(flags: dict[str, Any]) -> bool:
    """Data gives the ranges of activations, and better codes in fewer than 8 bits."""
    scheme = SCHEMES.get(flags.get("quant", ""))
    return scheme is not None and not scheme.by_builder and (scheme.needs_data or scheme.weights.codes.bits < 8)


def _refuse_without_kernels(engine: str, schemes: Iterable[str], gpus: Gpus) -> None:
    if gpus.generation is None:
        raise UnsupportedError(f"TensorRT-LLM needs an Ampere GPU or a later one, and the {gpus.name} is older.")
    for scheme in schemes:
        if gpus.generation not in cell(engine, scheme).row.gpus:
            raise UnsupportedError(f"This route has no kernels for {scheme} on the {gpus.name}.")

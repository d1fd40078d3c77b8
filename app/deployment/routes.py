"""The ways to serve a model on some GPUs: by an engine or by TensorRT-LLM's PyTorch backend, split and quantised."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from ...canonical.model import Model
from ...canonical.quantization import Ranges
from ...common.arithmetic import ceil_div
from ...common.errors import InputError, UnsupportedError
from ...exporters.base import Exporter
from ...exporters.hf.pytorch_backend import LISTED
from ...exporters.trtllm.mapping import Mapping, divisors
from ...exporters.trtllm.quantization import BY_BUILDER
from ...exporters.trtllm.serving import plugin_faults
from ...tensors.dtypes import F32
from ...tensors.schemes import SCHEMES, Scheme
from .. import registry
from ..planning import parse_options
from ..weight_summary import summarize
from .gpus import Gpus
from .sizes import Sizes
from .weights import folder_of, stage_bytes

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

    @property
    def needs_data(self) -> bool:
        return self.flags.get("quant") != "keep" and any(scheme.needs_data for scheme in self.schemes)


class Routes:
    """Tries every split and scheme on the exporters themselves, and keeps the first reason why a route has none."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        # Sizes depend neither on the tokenizer nor on what calibration measures.
        # The dtype is stated, since a plan of a few layers might find another.
        quantization = replace(model.quantization, ranges=Ranges())
        self._model = replace(model, tokenizer=None, quantization=quantization, source_dtype=model.dtype)
        self._sizes = sizes
        stored, _, _remark = (summarize(model).quantization or "").partition(" (")
        self._own_schemes = tuple(SCHEMES.get(name) or Scheme(name, "", 8) for name in stored.split(", ") if name)
        self._folders: dict[str | None, tuple[int, tuple[str, ...]] | InputError] = {}
        self.refusals: dict[RouteName, str] = {}

    def on(self, gpus: Gpus) -> list[Route]:
        """Each route on all of the GPUs, or on as many of them as it can be split over."""
        found: list[Route] = []
        for name in TARGETS:
            counts = (list(self._tried(name, gpus, count)) for count in range(gpus.count, 0, -1))
            found += next(filter(None, counts), [])
        return found

    def _tried(self, name: RouteName, gpus: Gpus, count: int) -> Iterator[Route]:
        exporter = registry.exporter(TARGETS[name])
        for flags, schemes in self._schemes(exporter):
            for tp in reversed(divisors(count)):
                try:
                    _refuse_without_kernels(name, schemes, gpus)
                    make = self._engine if name == "engine" else self._pytorch
                    yield make(exporter, flags, schemes, tp, count // tp)
                except InputError as error:
                    self.refusals.setdefault(name, str(error))

    def _schemes(self, exporter: Exporter[Any]) -> Iterator[tuple[dict[str, Any], tuple[Scheme, ...]]]:
        """The source's own form first, then 16 bits, then every scheme that the target writes."""
        dtype = {"dtype": "bf16"} if self._model.dtype == F32 else {}
        if self._own_schemes:
            yield {"quant": "keep"}, self._own_schemes
        yield dtype | ({"quant": "none"} if self._own_schemes else {}), ()
        quant = next(field for field in dataclasses.fields(exporter.options) if field.name == "quant")
        for name in (name for name in quant.metadata["choices"] if name in SCHEMES):
            if (SCHEMES[name],) != self._own_schemes:
                yield dtype | {"quant": name}, (SCHEMES[name],)

    def _engine(
        self, exporter: Exporter[Any], flags: dict[str, Any], schemes: tuple[Scheme, ...], tp: int, pp: int
    ) -> Route:
        model = self._model
        flags = {"tp": tp, "pp": pp, **flags}
        options = parse_options(exporter, flags)
        caveats = tuple(exporter.judge(model, options))
        for fault in plugin_faults(model.config):
            raise UnsupportedError(fault)
        stored = on_gpu = stage_bytes(model, exporter, options)
        if rounded_later := next((scheme for scheme in schemes if scheme.name in BY_BUILDER), None):
            stages = Mapping(tp=1, pp=pp).stages(len(model.config.layers))
            saved = (self._sizes.matrix_parameters(stage) * (16 - rounded_later.bits) / 8 / tp for stage in stages)
            on_gpu = [int(size - less) for size, less in zip(stored, saved, strict=True)]
        return Route("engine", tp, pp, flags, schemes, max(stored), on_gpu, rounded_later is None, caveats)

    def _pytorch(
        self, exporter: Exporter[Any], flags: dict[str, Any], schemes: tuple[Scheme, ...], tp: int, pp: int
    ) -> Route:
        """The backend splits a folder as it loads it, so what a GPU holds is an estimate."""
        if (quant := flags.get("quant")) not in self._folders:
            try:
                self._folders[quant] = self._folder(exporter, flags)
            except InputError as error:
                self._folders[quant] = error
        if isinstance(folder := self._folders[quant], InputError):
            raise folder
        self._sizes.refuse_split(tp, pp, whole_kv_heads=any(scheme.name == "fp8" for scheme in schemes))
        (total, caveats), layers = folder, self._sizes.layers
        shares = [ceil_div(total * len(stage), layers * tp) for stage in Mapping(tp=1, pp=pp).stages(layers)]
        return Route("pytorch", tp, pp, flags, schemes, total, shares, tp * pp == 1, caveats)

    def _folder(self, exporter: Exporter[Any], flags: dict[str, Any]) -> tuple[int, tuple[str, ...]]:
        options = parse_options(exporter, flags)
        model = exporter.prepare(self._model, options)
        caveats = tuple(exporter.judge(model, options))
        total, classes = folder_of(model, exporter, options)
        if LISTED.isdisjoint(classes):
            name = classes[0] if classes else "this model's class"
            raise UnsupportedError(f"TensorRT-LLM's PyTorch backend does not list {name}.")
        return total, caveats


def _refuse_without_kernels(route: RouteName, schemes: tuple[Scheme, ...], gpus: Gpus) -> None:
    if gpus.generation is None:
        raise UnsupportedError(f"TensorRT-LLM needs an Ampere GPU or a later one, and the {gpus.name} is older.")
    for scheme in schemes:
        if gpus.generation not in (scheme.engine_gpus if route == "engine" else scheme.serve_gpus):
            raise UnsupportedError(f"This route has no kernels for {scheme.name} on the {gpus.name}.")

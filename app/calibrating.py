"""What an export finds before it writes: all that `--calibrate` gives, and the peaks that set shared scales."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from ..canonical.model import ByNameModel, DecoderModel, Model
from ..common.coded import Coded
from ..common.texts import BUILTIN
from ..exporters.base import Options
from ..exporters.schemes import RoundingOptions
from ..jobs.threads import MOST_THREADS
from ..quantization.checksum import checksum_key
from ..quantization.statistics import Measurements
from ..runtime_formats.manifest import Job
from ..runtime_formats.plan import Plan
from ..storage.stopping import worker_pool
from ..tensors.measured import Measured
from ..tensors.reading import Readable, ancestry
from ..tensors.tensor import Tensor
from .provenance import flags_of
from .resources import Resources, torch_device

if TYPE_CHECKING:
    from ..calibration import Calibration
    from ..calibration.by_name import CalibrationByName
    from ..calibration.deferred import Deferred
    from ..calibration.sample import Sample
    from ..engines.user_text import UserText
    from .importance_files import SavedImatrix

FEW_TOKENS = 256
UNCALIBRATED = f"No data guides the rounding. --calibrate {BUILTIN} takes longer, and loses less at the same size."
WITHOUT_GPTQ = "A model that is known by name is rounded by a search that the data guides, and not by GPTQ."


class Measuring:
    def __init__(self, model: Model, options: Options) -> None:
        """Reads the calibration data, if there is any, but no weights."""
        self.model = model
        """With its measurements, which are lazy."""
        self.chosen: dict[str, Any] = {}
        """For the manifest."""
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.sample: Sample | None = None
        self.saved_imatrix: SavedImatrix | None = None
        self._calibration: Calibration | None = None
        self._by_name: CalibrationByName | None = None
        if not isinstance(options, RoundingOptions):
            return
        if options.calibrate and isinstance(model, DecoderModel):
            self._read(model, options.calibrate, options)
        elif options.calibrate and isinstance(model, ByNameModel):
            self._read_by_name(model, options.calibrate, options)
        elif options.imatrix:
            from .importance_files import with_imatrix

            self.model, sha256, self.warnings = with_imatrix(model, options.imatrix)
            self.chosen["imatrix_sha256"] = sha256
        elif options.rounds and options.method() == "search" and isinstance(model, DecoderModel) and model.tokenizer:
            self.notes.append(UNCALIBRATED)
        if options.rounds:
            self.chosen["rounding"] = options.method()
        if self._by_name and self.chosen.get("rounding") == "gptq":
            self.chosen["rounding"] = "search"
            self.notes.append(WITHOUT_GPTQ)

    def _read(self, model: DecoderModel, source: str | tuple[Any, ...], options: RoundingOptions) -> None:
        from ..calibration import Calibration
        from ..calibration.sample import read_sample

        text = _text(model, source)
        sample = read_sample(text, model, options.calibrate_tokens)
        export = json.dumps([type(options).__qualname__, type(options).__module__, flags_of(options)], default=str)
        self._calibration = Calibration(model, sample, export, torch_device(options.device))
        self._adopt(self._calibration.measurements, text, sample, options)
        if options.save_imatrix:
            from .importance_files import SavedImatrix

            dataset = os.path.basename(source) if isinstance(source, str) else "texts"
            self.saved_imatrix = SavedImatrix(options.save_imatrix, self.model.as_decoder(), dataset, sample.sequences)

    def _read_by_name(self, model: ByNameModel, source: str | tuple[Any, ...], options: RoundingOptions) -> None:
        from ..calibration.by_name import CalibrationByName
        from ..exporters.hf.options import HfOptions
        from ..exporters.hf.quant.linears import matrices_by_name

        if not isinstance(options, HfOptions):  # Any other target refuses the model.
            return
        self._by_name = CalibrationByName(model, matrices_by_name(model.tensors, options.quant_exclude))
        text = _text(model, source)
        sample = self._by_name.sample(text, options.calibrate_tokens)
        # It reads the weights and may warn, so it runs with the model's checks.
        self.model = replace(
            model, checks=(*model.checks, functools.cache(functools.partial(self._by_name.run, sample)))
        )
        self._adopt(self._by_name.measurements, text, sample, options)

    def _adopt(self, measurements: Measurements, text: UserText, sample: Sample, options: RoundingOptions) -> None:
        self.sample = sample
        self.model = replace(self.model, quantization=replace(self.model.quantization, measurements=measurements))
        self.chosen = {"calibration": {"sha256": sample.sha256, "tokens": sample.tokens}}
        if not isinstance(options.calibrate, str):
            self.chosen["calibrate"] = None  # The user's texts are not for publishing.
        if sample.tokens < min(FEW_TOKENS, options.calibrate_tokens):
            message = f"{text} has only {sample.tokens} tokens, too few to show what the model sees. Give more text."
            self.warnings.append(Coded("little-calibration-data", message))

    def least_memory(self, plan: Plan) -> int:
        """What calibration needs beyond that which the process holds."""
        if self._by_name:
            return self._by_name.least_memory
        return self._calibration.needs(_deferred_in(plan)).least if self._calibration else 0

    def measure(self, plan: Plan, job: Job, resources: Resources, progress: Any) -> list[str]:
        """Find all that the plan waits for, and return notes. A `progress` may have a `calibrating` method."""
        notes = []
        if calibration := self._calibration:
            matrices = _deferred_in(plan)
            inputs = msgspec.to_builtins(msgspec.structs.replace(job, target="", options={}))
            identity = None if self.model.origin.in_memory else json.dumps(inputs)
            budget = calibration.needs(matrices).budget(resources.spare_memory(), resources.cores)
            done = calibration.resume(matrices, identity, budget.threads)
            if done:
                notes.append(f"{done} layers were calibrated by an earlier run, on the same model and tokens.")
            if done < calibration.layers:
                report = layer_progress(progress)
                with resources.workers(budget.threads, budget.device, has_tasks=bool(matrices)) as workers:
                    calibration.run(matrices, done, budget, workers, report)
        if self.model.quantization.measurements.ranges or self.model.origin.loras:
            waiting = dict.fromkeys(each for each in _tensors_in(plan) if isinstance(each, Measured))
            with worker_pool(min(resources.cores, MOST_THREADS)) as pool:
                list(pool.map(Measured.value, waiting))
        return notes

    def checksums(self, plan: Plan) -> dict[str, str]:
        """For `Manifest.gptq_checksums`, once the plan is measured."""
        sums: dict[str, int] = defaultdict(int)
        for matrix in _deferred_in(plan) if self._calibration else ():
            sums[checksum_key(matrix.linear.inputs)] += matrix.checksum or 0
        return {key: f"{sums[key] % 2**32:08x}" for key in sorted(sums)}

    def in_cache(self) -> AbstractContextManager[None]:
        """Around `measure` and all reading of the plan."""
        return self._calibration.in_cache() if self._calibration else nullcontext()


def layer_progress(progress: Any) -> Callable[[int, int], None]:
    """What is told how many layers are done, and of how many."""
    return getattr(progress, "calibrating", lambda done, total: None)


def _text(model: Model, source: str | tuple[Any, ...]) -> UserText:
    from ..calibration.sample import builtin_text
    from ..engines.user_text import UserText

    return (
        builtin_text(model.require_tokenizer("--calibrate")) if source == BUILTIN else UserText(source, "--calibrate")
    )


def _tensors_in(plan: Plan) -> Iterable[Readable]:
    return ancestry(segment for file in plan.files for segment in file.segments if isinstance(segment, Tensor))


def _deferred_in(plan: Plan) -> list[Deferred]:
    from ..calibration.deferred import DeferredField

    return list(dict.fromkeys(each.deferred for each in _tensors_in(plan) if isinstance(each, DeferredField)))

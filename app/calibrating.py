"""What an export measures before it writes: the ranges of `--calibrate`, and the peaks that set shared scales."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from ..canonical.model import DecoderModel, Model
from ..common.coded import Coded
from ..exporters.base import Options
from ..exporters.schemes import RoundingOptions
from ..jobs.container import usable_cores
from ..jobs.threads import MOST_THREADS
from ..quantization.statistics import Measurements
from ..runtime_formats.manifest import Job
from ..runtime_formats.plan import Plan
from ..storage.stopping import worker_pool
from ..tensors.measured import Measured
from ..tensors.reading import ancestry
from ..tensors.tensor import Tensor

if TYPE_CHECKING:
    from ..calibration import Calibration

FEW_TOKENS = 256


class Measuring:
    def __init__(self, model: Model, options: Options) -> None:
        """Reads the calibration data, if there is any, but no weights."""
        self.model = model
        """With its ranges, which are lazy."""
        self.chosen: dict[str, Any] = {}
        """For the manifest."""
        self.warnings: list[str] = []
        self._calibration: Calibration | None = None
        if isinstance(options, RoundingOptions) and options.calibrate and isinstance(model, DecoderModel):
            self._read(model, options.calibrate, options.calibrate_tokens)
        if isinstance(options, RoundingOptions) and options.rounds:
            self.chosen["rounding"] = options.method()

    def _read(self, model: DecoderModel, source: str | tuple[Any, ...], most_tokens: int) -> None:
        from ..calibration import Calibration
        from ..calibration.sample import read_sample
        from ..engines.user_text import UserText

        text = UserText(source, "--calibrate")
        sample = read_sample(text, model, most_tokens)
        self._calibration = Calibration(model, sample)
        measurements = Measurements(self._calibration.ranges)
        self.model = replace(model, quantization=replace(model.quantization, measurements=measurements))
        self.chosen = {"calibration": {"sha256": sample.sha256, "tokens": sample.tokens}}
        if not isinstance(source, str):
            self.chosen["calibrate"] = None  # The user's texts are not for publishing.
        if sample.tokens < min(FEW_TOKENS, most_tokens):
            message = f"{text} has only {sample.tokens} tokens, so larger activations will be clipped. Give more text."
            self.warnings.append(Coded("little-calibration-data", message))

    def measure(self, plan: Plan, job: Job, threads: int | None, progress: Any) -> list[str]:
        """Find every number that the plan waits for, and return notes. A `progress` may have a `calibrating` method."""
        notes, threads = [], threads or usable_cores()
        if calibration := self._calibration:
            inputs = msgspec.to_builtins(msgspec.structs.replace(job, target="", options={}))
            identity = None if self.model.origin.in_memory else json.dumps(inputs)
            calibration.run(identity, threads, getattr(progress, "calibrating", None))
            if done := calibration.resumed_after:
                notes.append(f"{done} layers were calibrated by an earlier run, on the same model and tokens.")
        tensors = (segment for file in plan.files for segment in file.segments if isinstance(segment, Tensor))
        if self.model.quantization.measurements.ranges or self.model.origin.loras:
            with worker_pool(min(threads, MOST_THREADS)) as pool:
                list(pool.map(Measured.value, (each for each in ancestry(tensors) if isinstance(each, Measured))))
        return notes

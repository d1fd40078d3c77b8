"""Step 4: the logits of both models. The cost of rounding and of a target's shortfalls is reported, not judged."""

from __future__ import annotations

import math
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..canonical.model import DecoderModel
from ..canonical.parts.experts import Experts
from ..common.errors import InputError
from ..engines.forward import KEEP_BYTES, NumpySession
from ..engines.forward.rounded import rounded_at_run_time, rounding_hooks
from ..engines.forward.threads import side_by_side
from ..engines.forward.weights import Hooks
from ..tensors.dtypes import F32, Array
from .distance import distance, divergences, largest_error
from .export import Export
from .gate import Gate
from .memory import Room
from .report import Step, judged
from .rules import Runtime
from .sample import TOKENS, Prompt, prompt_for
from .scale_ranges import ScaleRanges
from .transformers_reference import Reference
from .values import Expectation

_SAME_ARITHMETIC = 1e-3
"""As a share of the largest logit: what the same sums may differ by in another order, in fp32."""
_OTHER_PROGRAM = 1e-2
"""transformers takes rope's angles in fp32, which at far positions costs more."""
_HALF_PRECISION_KL = 0.02
_RUNTIME_BYTES, _RUNTIME_COPIES = 100 << 20, 3
"""onnxruntime holds its weights as they are stored, in fp32, and packed for its products."""


def check_logits(
    export: Export,
    runtime: Runtime | None,
    expectation: Expectation,
    reference: Reference | None,
    gate: Gate,
    pool: Executor,
    room: Room,
    has_same_values: bool = False,
) -> Step:
    """`has_same_values` says that the values step found every tensor of the export equal to the source's."""
    source, stored = expectation.source, export.decoder
    if stored.config.vocab_size != source.config.vocab_size:
        return Step("not checked", "the vocabularies differ in size")
    rounded = rounded_at_run_time(stored)
    ranges = ScaleRanges(stored)
    hooks = {stored: ranges.watching(rounding_hooks(stored))} if rounded else {}
    trial = _Trial(prompt_for(source, expectation.reachable.config.context), pool, room.threads, hooks)
    verdicts, not_checked = [], list(export.later_rounding)
    if expectation.folded:
        verdicts.append(_folding_fault(expectation, trial))
    trial.keep_only(source)
    is_same_model = has_same_values and stored.config == source.config and not rounded
    original = stored if is_same_model else source
    trial.run_together(stored, original)
    try:
        logits = trial.run(stored)
    except InputError:
        return Step("not checked", "the export cannot run the source's prompt, for the reason that step 3 gives")
    if not math.isfinite(_peak(logits)):
        return judged("", [f"{export.location} gives logits that are not finite."])
    if rounded:
        verdicts += ranges.faults(source)
    truth = trial.run(original)
    if reference:
        ours, theirs = trial.run(reference.model.as_decoder()), reference.logits(trial.prompt)
        verdicts.append(_fault("weightcast and transformers disagree on the source", ours, theirs, _OTHER_PROGRAM))
        truth = theirs if reference.model is source else truth
    cost = distance(logits, truth)
    del logits, truth
    trial.keep_only(None)
    if runtime and (why_not := _why_not_run(export, room)):
        not_checked.append(f"The {runtime.runs} in {runtime.dependency.module}, which {why_not}.")
    elif runtime:
        verdicts.append(_runtime_fault(export, runtime, trial))
    summary = f"{cost} ({len(trial.prompt.ids)} tokens, up to position {trial.prompt.positions[-1]:,})"
    summary += f", with {' and '.join(rounded)} rounded as on a GPU" if rounded else ""
    step = judged(summary, filter(None, verdicts)) if verdicts else Step("reported", summary)
    step = replace(step, figures=cost._asdict(), not_checked=tuple(not_checked))
    return gate.scored(step, source, stored, room.threads)


def _why_not_run(export: Export, room: Room) -> str | None:
    """For a real consumer, which loads all of the model."""
    if "://" in export.location.address:
        return "reads only local files"
    weights, spare = export.model.parameters * F32.itemsize, room.spare()
    if weights > KEEP_BYTES:
        return "would hold the whole model in memory"
    needed = _RUNTIME_BYTES + _RUNTIME_COPIES * (weights + TOKENS * export.decoder.config.vocab_size * F32.itemsize)
    if spare is not None and needed > spare:
        return f"would take about {(needed - spare) / 1e6:,.0f}MB more than the bound on memory allows"
    return None


class _Trial:
    """Runs each model once on one prompt."""

    def __init__(self, prompt: Prompt, pool: Executor, threads: int, hooks: Mapping[DecoderModel, Hooks]) -> None:
        self.prompt, self.pool = prompt, pool
        self._threads, self._hooks = threads, hooks
        self._logits: dict[DecoderModel, Array] = {}

    def keep_only(self, kept: DecoderModel | None) -> None:
        """With a large vocabulary, each model's logits take 64 MB."""
        self._logits = {model: logits for model, logits in self._logits.items() if model is kept}

    def run(self, model: DecoderModel) -> Array:
        return side_by_side(self._logits_of, [model], 1)[0]

    def run_together(self, *models: DecoderModel) -> None:
        """Ahead of `run`, which reports any error. One model's products fill the pool while the other attends."""

        def attempt(model: DecoderModel) -> None:
            with suppress(InputError):
                self._logits_of(model)

        side_by_side(attempt, dict.fromkeys(models), self._threads)

    def _logits_of(self, model: DecoderModel) -> Array:
        if model not in self._logits:
            session = NumpySession(model, 0, self.pool, self._hooks.get(model))
            self._logits[model] = session.feed(self.prompt.ids, all_logits=True, positions=self.prompt.positions)
        return self._logits[model]


def _folding_fault(expectation: Expectation, trial: _Trial) -> str | None:
    trial.run_together(expectation.expected, expectation.reachable)
    folded, exact = trial.run(expectation.expected), trial.run(expectation.reachable)
    return _fault("Folding tensors for this target changes the logits", folded, exact, _SAME_ARITHMETIC)


def _peak(logits: Array) -> float:
    """The largest magnitude, found without a copy. It is NaN if any is."""
    return float(np.maximum(logits.max(), -logits.min()))


def _fault(claim: str, logits: Array, truth: Array, share: float) -> str | None:
    is_close = largest_error(logits, truth) <= share * _peak(truth)
    return None if is_close else f"{claim}: {distance(logits, truth)}."


def _runtime_fault(export: Export, runtime: Runtime, trial: _Trial) -> str | None:
    """The real consumer against our forward pass over the same stored weights, so that their rounding cancels."""
    runtime.dependency.require()
    ids = trial.prompt.ids
    truth = _Trial(Prompt(ids, list(range(len(ids)))), trial.pool, 1, {}).run(export.decoder)
    try:
        session = runtime.start(export)
        parts = (ids[:-1], ids[-1:])  # The second goes through its kv cache.
        logits = np.concatenate([session.feed(part, all_logits=True) for part in parts if part])
    except InputError as error:
        return str(error)
    if export.model.dtype != F32 and _is_half_precision_noise(divergences(logits, truth), export.decoder):
        return None
    claim = f"The {runtime.runs} in {export.location} does not compute its config"
    return _fault(claim, logits, truth, _SAME_ARITHMETIC)


def _is_half_precision_noise(by_position: Array, model: DecoderModel) -> bool:
    """In a mixture, rounding sends a few tokens to another expert, so there the typical position is judged too."""
    if by_position.mean() <= _HALF_PRECISION_KL:
        return True
    return model.config.find(Experts) is not None and bool(np.median(by_position) <= _HALF_PRECISION_KL / 10)

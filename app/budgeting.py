"""`--quant auto`: measuring what each matrix costs, and finding the choice that meets `--max-size` or `--max-kl`."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence

from ..calibration.cache import cache_root, writing_cache
from ..calibration.sample import Sample, builtin_text, read_sample
from ..calibration.sensitivity import least_memory, measure_sensitivities
from ..canonical.model import DecoderModel, Model
from ..common.errors import InputError
from ..jobs.destinations import destination_for
from ..jobs.writer import write
from ..quantization import budget
from ..quantization.budget import Choice, Unit
from ..runtime_formats.manifest import Manifest
from ..runtime_formats.plan import Plan
from ..verification.gate import Gate
from .loading import load
from .resources import Resources

FLOATS = "floats"
_SAMPLE_TOKENS = 16384

Planner = Callable[[Choice], Plan]


class Budgeting:
    def __init__(
        self, model: DecoderModel, max_size: int | None, gate: Gate | None, calibration: Sample | None, plan: Planner
    ) -> None:
        """Refuses a budget that no choice can meet, as far as that shows without weights."""
        self._model, self._max_size, self._plan = model, max_size, plan
        self.max_kl = gate.max_kl if gate else None
        self.least_memory = least_memory(model.config)
        if max_size is None and self.max_kl is None:
            raise InputError("--quant auto needs a budget. Add --max-size SIZE or --max-kl X.")
        self._sample = calibration or read_sample(
            builtin_text(model.require_tokenizer("--quant auto")), model, _SAMPLE_TOKENS
        )
        if gate and self.max_kl is not None:
            _refuse_calibration_text(gate, self._sample, model)
        smallest = plan({})
        self._units = smallest.units
        if not self._units:
            raise InputError("--quant-exclude leaves --quant auto nothing to round. Exclude less.")
        if max_size is not None and smallest.size > max_size:
            raise InputError(
                f"--max-size is {max_size:,} bytes, and this model takes {smallest.size:,} in its smallest types. "
                f"Use --max-size {smallest.size} or more."
            )

    def guess(self) -> Choice:
        """A choice that reads no weights. It has about the size of the real one, or for --max-kl alone, the least."""
        if self._max_size is None:
            return {}
        options = budget.guessed_options(self._units)
        return budget.schemes_of(budget.choose(options, self._room(options)))

    def choose(
        self, divergence: Callable[[Choice], float], threads: int, progress: Callable[[int, int], None]
    ) -> Choice:
        """`divergence` makes a trial export, and scores it on the held-out text."""
        groups = [unit.holds for unit in self._units]
        has_data = self._model.quantization.measurements.importance is not None
        sensitivities = measure_sensitivities(self._model, groups, self._sample.sequences, has_data, threads, progress)
        options = budget.measured_options(self._units, sensitivities)
        if self.max_kl is None:
            return budget.schemes_of(budget.choose(options, self._room(options)))
        return budget.schemes_of(budget.smallest_within(options, self.max_kl, self._room(options), divergence))

    def _room(self, options: budget.Options) -> int:
        """The bytes that --max-size leaves for the units. Headers and declarations vary a little with the choice."""
        if self._max_size is None:
            return sum(each[-1].size for each in options.values())
        smallest = budget.choose(options, 0)
        room = self._max_size - self._plan(budget.schemes_of(smallest)).size + budget.size_of(smallest)
        while (chosen := budget.choose(options, room)) != smallest:
            excess = self._plan(budget.schemes_of(chosen)).size - self._max_size
            if excess <= 0:
                break
            room = budget.size_of(chosen) - excess
        return room


def _refuse_calibration_text(gate: Gate, sample: Sample, model: DecoderModel) -> None:
    """A model that was fitted to a text does better on it than on any other."""
    assert gate.text
    seen = set(map(tuple, sample.sequences))
    scored = gate.text.sequences(model.require_tokenizer(gate.text.flag), model.config.context)
    if gate.text.sha256() == sample.sha256 or not seen.isdisjoint(map(tuple, scored)):
        raise InputError(
            f"{gate.text} holds text that the export is calibrated on, so it would understate the loss. "
            "Give other text, or leave --verify-text out."
        )


def trial_divergence(
    plan: Plan, manifest: Manifest, source: Model, gate: Gate, resources: Resources, suffix: str | None
) -> float:
    """That of the plan's output, as `verify` will measure it."""
    with writing_cache():
        cache_root().mkdir(0o700, parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="weightcast-trial-", dir=cache_root())
    with folder:
        out = os.path.join(folder.name, plan.files[0].name if suffix else "trial")
        destination = destination_for(out, suffix, verify=True)
        destination.check(plan, force=False, sources=())
        write(plan, destination, manifest, schedule=resources.schedules(network=False)[1])
        return gate.score(source.as_decoder(), load(out).as_decoder(), resources.cores).distance.kl_divergence


def names_of(choice: Choice) -> dict[str, str]:
    """For the manifest and the report."""
    return {unit: scheme.name if scheme else FLOATS for unit, scheme in choice.items()}


def summary(units: Sequence[Unit], choice: Choice) -> str:
    weights: Counter[str] = Counter()
    names = names_of(choice)
    for unit in units:
        weights[names[unit.name]] += sum(linear.weight.size for linear in unit.linears)
    shares = (f"{name} for {count / weights.total():.0%}" for name, count in weights.most_common())
    return f"--quant auto chose {', '.join(shares)} of the weights. The manifest has the scheme of each matrix."

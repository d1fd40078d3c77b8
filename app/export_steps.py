"""The steps of `export`: plan the job, look for an output that already is its result, and write."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from msgspec import structs

from ..canonical.model import Model
from ..common.coded import Coded
from ..common.errors import UnsupportedError, VerificationError
from ..exporters.base import AnyExporter, Options
from ..exporters.schemes import AUTO, BudgetOptions
from ..jobs.destinations import destination_for
from ..jobs.destinations.base import Destination
from ..jobs.destinations.image_options import ImageOptions
from ..jobs.writer import Progress, write
from ..runtime_formats.local_paths import RecordedPaths
from ..runtime_formats.manifest import FileRecord, Manifest, Verified
from ..runtime_formats.plan import Plan
from ..storage.location import Location
from ..tensors import kernels
from ..version import __version__
from . import registry
from .calibrating import Measuring, layer_progress
from .planning import drop_features, plan_export, suffix_warnings
from .provenance import flags_of, is_up_to_date, job_of, resume_key
from .resources import Resources
from .strictness import Strictness

if TYPE_CHECKING:
    from ..quantization.budget import Choice
    from ..verification.gate import Gate
    from .budgeting import Budgeting

NO_KERNELS = "The C kernels are not installed, so numpy casts, several times slower. Reinstall with a C compiler."
NOT_CHOSEN_YET = "--quant auto chooses by running the model, so a real run has other types and another size."
HALF_PUBLISHED = "A job was killed while it published this output. A real run first puts the earlier one back."


@dataclass(frozen=True)
class Request:
    """What `export` was asked for, checked as far as that needs no model."""

    exporter: AnyExporter
    options: Options
    destination: Destination
    image: ImageOptions
    dropped: tuple[str, ...]
    labels: Mapping[str, str]
    gate: Gate | None
    """None if the export is not to be verified."""
    strictness: Strictness
    resources: Resources
    sha256: bool
    dry_run: bool


@dataclass
class ExportJob:
    """A planned export. The steps add to its manifest and its notes."""

    request: Request
    model: Model
    plan: Plan
    measuring: Measuring
    destination: Destination
    manifest: Manifest
    """With absolute paths, as the report has them."""
    notes: list[str]
    """Besides those of the plan."""
    budgeting: Budgeting | None = None
    """For `--quant auto`."""
    is_damaged: bool = False
    """Whether the output is that of the same job, but has lost a file or failed verification."""

    @property
    def paths(self) -> RecordedPaths:
        output = self.destination.location()
        return RecordedPaths(output.parent if self.destination.single_file else output)

    def warn(self, warnings: list[str]) -> None:
        self.manifest = self.manifest.warned(warnings)
        self.request.strictness.refuse(self.manifest.warnings)

    def planned_with(self, choice: Choice) -> Plan:
        """The plan of the same job for one choice of `--quant auto`."""
        model = self.measuring.model
        model = replace(model, quantization=replace(model.quantization, choice=choice))
        return plan_export(model, self.request.exporter, self.request.options, self.request.destination.name).plan

    def adopt(self, choice: Choice) -> None:
        self.plan = self.planned_with(choice)
        self.destination = _entry_of(self.plan, self.request.destination, self.request)

    def least_memory(self, plan: Plan) -> int:
        """What the steps before and after writing need, beyond what the process holds."""
        least = max(self.measuring.least_memory(plan), self.budgeting.least_memory if self.budgeting else 0)
        if (gate := self.request.gate) is None:
            return least
        from ..verification.memory import needs_to_verify

        return max(least, needs_to_verify(self.model, gate.text is not None).least)

    @property
    def verifier(self) -> Callable[[Location], Verified] | None:
        if (gate := self.request.gate) is None:
            return None
        from .verifying import verify_staged

        def approve(staged: Location) -> Verified:
            found = verify_staged(staged, self.model, self.request.exporter.name, gate, self.request.resources)
            return gate.record(self.request.strictness.judged(found, caveats=False))

        return approve


def plan_job(source: Model, request: Request) -> ExportJob:
    """Make every check that needs neither weights nor a look at the output."""
    exporter, destination, gate = request.exporter, request.destination, request.gate
    source = replace(source, card=replace(source.card, labels=request.labels))
    if exporter.whole:  # So that calibration sees its decoder. A refusal comes below, with the ways out.
        with suppress(UnsupportedError):
            source = source.as_whole()
    measuring = Measuring(drop_features(source, request.dropped), request.options)
    model, plan, warnings = plan_export(measuring.model, exporter, request.options, destination.name)
    destination = _entry_of(plan, destination, request)
    options = {**flags_of(request.options), **plan.chosen, **measuring.chosen}
    is_auto = isinstance(request.options, BudgetOptions) and request.options.quant == AUTO
    if is_auto and gate and gate.max_kl is not None:
        options["max_kl"] = gate.max_kl
    inputs = job_of(model.origin, exporter.name, options, request.dropped)
    manifest = Manifest(tool_version=__version__, job=inputs, warnings=(), labels=dict(request.labels), files=())
    job = ExportJob(request, model, plan, measuring, destination, manifest, notes=[])
    job.warn([*warnings, *measuring.warnings, *suffix_warnings(destination.name, exporter)])
    if kernels.PATHS == ("numpy",):
        job.notes.append(NO_KERNELS)
    job.notes += measuring.notes
    if gate:
        job.notes += gate.check_source(model)
    if is_auto:
        from .budgeting import Budgeting

        job.budgeting = Budgeting(model.as_decoder(), options["max_size"], gate, measuring.sample, job.planned_with)
        job.adopt(job.budgeting.guess())
    return job


def _entry_of(plan: Plan, destination: Destination, request: Request) -> Destination:
    """The parts of a split model have numbered names, and the first stands for all."""
    exporter, entry = request.exporter, plan.files[0].name
    if exporter.suffix and entry != destination.name and exporter.name in registry.TARGETS:
        first_part = str(destination).removesuffix(destination.name) + entry
        return destination_for(first_part, exporter.suffix, request.gate is not None, request.image)
    return destination


def settle_output(job: ExportJob) -> None:
    """Undo what a job did that was killed while it published. A dry run only says so."""
    if not job.request.dry_run:
        job.destination.recover()
    elif job.destination.is_half_published():
        job.notes.append(HALF_PUBLISHED)


def reusable_output(job: ExportJob) -> Manifest | None:
    """The manifest of the output, if that is the whole result of the same job, and passes any verification."""
    request, destination = job.request, job.destination
    earlier = None if job.model.origin.in_memory else destination.earlier()
    if not earlier or not is_up_to_date(earlier, job.manifest, request.options, request.sha256, job.paths):
        return None
    job.is_damaged = True
    imatrix = job.measuring.saved_imatrix
    if not destination.holds_whole_export() or (imatrix and not imatrix.destination.holds_whole_export()):
        return None
    request.strictness.refuse(earlier.warnings)
    found = earlier
    if not request.dry_run and (verify := job.verifier):
        try:
            found = structs.replace(earlier, verification=verify(destination.location()))
        except VerificationError:
            return None
    job.is_damaged = False
    if request.gate and request.gate.is_set and found != earlier:
        destination.restate(found.to_publish(job.paths).to_bytes())
    return found


def write_job(job: ExportJob, force: bool, progress: Progress | None) -> Manifest:
    """Write the output and return its manifest. A dry run returns the manifest that it would have."""
    request, destination, plan = job.request, job.destination, job.plan
    force = force or (job.is_damaged and request.gate is not None)
    _check_outputs(job, force)
    network = "://" in f"{job.model.origin.source} {destination}"
    request.resources.require_room(plan, destination, network, job.least_memory)
    if request.dry_run:
        if shortage := destination.shortage(plan):
            job.warn([Coded("no-room", shortage)])
        if job.budgeting:
            job.notes.append(NOT_CHOSEN_YET)
        return structs.replace(job.manifest, files=tuple(FileRecord(file.name, file.size, None) for file in plan.files))
    job.warn([warning for check in job.model.checks for warning in check()])
    with job.measuring.in_cache():
        if job.budgeting:
            _choose_schemes(job, job.budgeting, progress)
            _check_outputs(job, force)
        job.notes += job.measuring.measure(job.plan, job.manifest.job, request.resources, progress)
        job.manifest = structs.replace(job.manifest, gptq_checksums=job.measuring.checksums(job.plan))
        written = _write_measured(job, network, progress)
        if imatrix := job.measuring.saved_imatrix:
            imatrix.write(job.manifest, request.resources.schedules(network)[1])
            job.notes.append(f"The importance matrix is in {imatrix.destination}.")
        return written


def _check_outputs(job: ExportJob, force: bool) -> None:
    sources = [address for files in job.model.origin.files.values() for address in files]
    job.destination.check(job.plan, force, sources)
    if imatrix := job.measuring.saved_imatrix:
        imatrix.check(job.destination, force, sources)


def _choose_schemes(job: ExportJob, budgeting: Budgeting, progress: Progress | None) -> None:
    """Settle the plan of `--quant auto`. A trial for `--max-kl` is a whole export, into the cache folder."""
    from .budgeting import names_of, summary, trial_divergence

    resources, gate = job.request.resources, job.request.gate

    def divergence(choice: Choice) -> float:
        plan = job.planned_with(choice)
        job.measuring.measure(plan, job.manifest.job, resources, progress)
        assert gate
        found = trial_divergence(plan, job.manifest, job.model, gate, resources, job.request.exporter.suffix)
        job.notes.append(f"A trial of {plan.size:,} bytes had a KL divergence of {found:.3g}.")
        return found

    choice = budgeting.choose(divergence, resources.cores, layer_progress(progress))
    job.adopt(choice)
    job.manifest = structs.replace(job.manifest, choice=names_of(choice))
    job.notes.append(summary(job.plan.units, choice))


def _write_measured(job: ExportJob, network: bool, progress: Progress | None) -> Manifest:
    """The key covers GPTQ's checksums, so a job never resumes a file that holds another run's codes."""
    request, destination, plan = job.request, job.destination, job.plan
    key = None if job.model.origin.in_memory else resume_key(job.manifest, plan, request.sha256)
    schedule, here = request.resources.schedules(network)
    written = write(
        plan,
        destination,
        job.manifest.to_publish(job.paths),
        schedule=here if destination.is_ordered else schedule,
        hashing=here if request.sha256 else None,
        key=key,
        progress=progress,
        approve=job.verifier,
    )
    return structs.replace(written, warnings=job.manifest.warnings)

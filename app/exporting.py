"""`export`: plan a model for a target, and write the plan."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..canonical.model import Model
from ..common.coded import Coded, code_of
from ..common.errors import VerificationError
from ..jobs.destinations import destination_for
from ..jobs.writer import Progress, write
from ..runtime_formats.manifest import FileRecord, Manifest
from ..storage.location import Location
from ..tensors import kernels
from ..version import __version__
from . import registry
from .calibrating import Measuring
from .loading import Adapters, PathLike, as_model
from .planning import (
    drop_features,
    feature_names,
    parse_options,
    plan_export,
    suffix_warnings,
)
from .provenance import checked_labels, flags_of, is_up_to_date, job_of, resume_key
from .resources import Resources
from .strictness import Strictness

NO_KERNELS = "The C kernels are not installed, so numpy casts, several times slower. Reinstall with a C compiler."
HALF_PUBLISHED = "A job was killed while it published this output. A real run first puts the earlier one back."


@dataclass(frozen=True)
class ExportReport:
    status: str
    """"written"; "planned" for a dry run; or "skipped", if the output was up to date."""
    target: str
    output: str
    options: Mapping[str, Any]
    """With the defaults filled in."""
    files: tuple[FileRecord, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    usage: tuple[str, ...]
    """The shell commands that use the output."""
    verified: bool
    seconds: float
    depth: str = "modelled"
    """Or "by name", if weightcast knows the model's tensors and files but not what they compute."""
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def warning_codes(self) -> tuple[str, ...]:
        return tuple(map(code_of, self.warnings))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def to_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "size": self.size, "warning_codes": self.warning_codes}


def export(
    source: Any,
    out: PathLike,
    target: str,
    *,
    tokenizer: Any = None,
    lora: Adapters = None,
    overrides: Mapping[str, Any] | None = None,
    config: Any = None,
    drop: Iterable[str] = (),
    verify: bool = False,
    max_kl: float | None = None,
    verify_text: PathLike | None = None,
    strict: bool = False,
    allow: Iterable[str] = (),
    sha256: bool = False,
    label: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    force: bool = False,
    skip_unchanged: bool = False,
    stream: bool = False,
    threads: int | None = None,
    max_memory: int | str | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ExportReport:
    """Write a model for a target. The output appears whole or not at all.

    Args:
        source: A model from `load`, or anything that `load` takes, with its `tokenizer`, `lora`, `overrides`,
            `config` and `stream`.
        out: A folder or a file, as the target has it; local or s3://.
        target: "trtllm", "opennmt", "yalm", "onnx", "hf" or "gguf".
        drop: Features to leave out instead of being refused for them.
        verify: Check the export against the source before it is published.
        max_kl, verify_text: As for `verify`. Each turns `verify` on.
        strict: Refuse instead of warning, and fail for what `verify` leaves unchecked.
        allow: The codes of the warnings that `strict` accepts.
        sha256: Record each file's SHA-256 in the manifest.
        label: Your own facts for the manifest, by key.
        dry_run: Make every check that needs no weights, and write nothing.
        force: Replace an earlier export.
        skip_unchanged: Do nothing if the output's manifest shows the same inputs and options. With `verify`, that
            output is verified, and written again if it fails.
        threads: Default: by the cores and memory that this process may use.
        max_memory: The most that this process may hold while it plans and writes, in bytes or as "512MB".
        ray: The address of a Ray cluster to do the work.
        progress: Called with the bytes written and the bytes in all. Its method `calibrating`, if it has one, is
            called with the layers measured and the layers in all.
        **options: The target's own, named as their flags are: `dtype`, `tp`, `parallel_embedding`, ...
    """
    started = time.perf_counter()
    exporter = registry.exporter(target)
    parsed = parse_options(exporter, options)
    resources, strictness = Resources.of(threads, max_memory, ray), Strictness.of(strict, allow)
    labels = checked_labels(label)
    verify = verify or max_kl is not None or verify_text is not None
    dropped = feature_names(drop)
    destination = destination_for(out, single_file=exporter.suffix is not None, verify=verify)
    stream = stream or dry_run or ray is not None or "://" in str(out)
    model = drop_features(as_model(source, tokenizer, lora, overrides, config, stream), dropped)
    measuring = Measuring(model, parsed)
    model, plan, warnings = plan_export(measuring.model, exporter, parsed, destination.name)
    if exporter.suffix and (entry := plan.files[0].name) != destination.name and target in registry.TARGETS:
        # The parts of a split model have numbered names, and the first stands for all.
        destination = destination_for(str(destination).removesuffix(destination.name) + entry, True, verify=verify)
    job = job_of(model.origin, target, {**flags_of(parsed), **plan.chosen, **measuring.chosen}, dropped)
    manifest = Manifest(__version__, job, warnings=(), files=(), labels=labels)
    manifest = manifest.warned([*warnings, *measuring.warnings, *suffix_warnings(destination.name, exporter)])
    strictness.refuse(manifest.warnings)
    notes = [*plan.notes, *([NO_KERNELS] if kernels.PATHS == ("numpy",) else [])]
    notes += resources.notes(verifies=verify, calibrates="calibration" in measuring.chosen)
    approve = _verifier(model, target, max_kl, verify_text, strictness) if verify else None

    if not dry_run:
        destination.recover()
    elif destination.is_half_published():
        notes.append(HALF_PUBLISHED)
    earlier = destination.earlier() if skip_unchanged and not model.origin.in_memory else None
    earlier = earlier if earlier and is_up_to_date(earlier, manifest, parsed, sha256) else None
    if earlier and destination.current() and (dry_run or _passes(approve, destination.location())):
        status, manifest = "skipped", earlier
        strictness.refuse(manifest.warnings)
    else:
        sources = [address for files in model.origin.files.values() for address in files]
        destination.check(plan, force or bool(earlier and verify), sources)
        network = "://" in f"{model.origin.source} {destination}"
        resources.require_room(plan, destination, network)
        if dry_run:
            status, files = "planned", tuple(FileRecord(file.name, file.size) for file in plan.files)
            shortage = destination.shortage(plan)
            manifest = replace(manifest, files=files).warned([Coded("no-room", shortage)] if shortage else [])
            strictness.refuse(manifest.warnings)
        else:
            status, key = "written", None if model.origin.in_memory else resume_key(manifest, plan, sha256)
            manifest = manifest.warned(warning for check in model.checks for warning in check())
            strictness.refuse(manifest.warnings)
            notes += measuring.measure(plan, job, threads, progress)
            schedule, here = resources.schedules(network)
            manifest = write(
                plan,
                destination,
                manifest,
                schedule=schedule,
                hashing=here if sha256 else None,
                key=key,
                progress=progress,
                approve=approve,
            )
    return ExportReport(
        status,
        target,
        str(destination),
        job.options,
        manifest.files,
        manifest.warnings,
        tuple(notes),
        tuple(plan.usage(str(destination))),
        verified=verify and not dry_run,
        seconds=round(time.perf_counter() - started, 3),
        depth=model.depth,
        labels=labels,
    )


def _verifier(
    model: Model, target: str, max_kl: float | None, verify_text: PathLike | None, strictness: Strictness
) -> Callable[[Location], None]:
    from ..verification.gate import checked_gate
    from .verifying import verify_staged

    gate = checked_gate(max_kl, verify_text)

    def approve(staged: Location) -> None:
        strictness.judged(verify_staged(staged, model, target, gate), caveats=False)

    return approve


def _passes(approve: Callable[[Location], None] | None, output: Location) -> bool:
    try:
        if approve:
            approve(output)
    except VerificationError:
        return False
    return True

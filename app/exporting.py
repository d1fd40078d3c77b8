"""`export`: plan a model for a target, and write the plan."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..canonical.model import Model, Origin
from ..common.errors import InputError
from ..exporters.base import Options
from ..exporters.source_files import with_source_files
from ..exporters.unused import refuse_unused
from ..jobs.destinations import destination_for
from ..jobs.pieces import Schedule
from ..jobs.threads import on_threads
from ..jobs.writer import Progress, write
from ..runtime_formats.manifest import FileRecord, Input, Job, Manifest
from ..runtime_formats.plan import Plan
from ..storage.location import Location
from ..tensors import kernels
from ..version import __version__
from . import registry
from .loading import PathLike, as_model
from .planning import drop_features, feature_names, judge, parse_options, vocabulary_warnings
from .text_settings import stopping_at_end_token, text_warnings

NO_KERNELS = "The C kernels are not installed, so numpy casts, several times slower. Reinstall with a C compiler."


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

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def to_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "size": self.size}


def export(
    source: Any,
    out: PathLike,
    target: str,
    *,
    tokenizer: Any = None,
    lora: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    verify: bool = False,
    dry_run: bool = False,
    force: bool = False,
    skip_unchanged: bool = False,
    stream: bool = False,
    threads: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ExportReport:
    """Write a model for a target. The output appears whole or not at all.

    Args:
        source: A model from `load`, or anything that `load` takes, with its `tokenizer`, `lora`, `overrides` and
            `stream`.
        out: A folder or a file, as the target has it; local or s3://.
        target: "trtllm", "opennmt", "yalm", "onnx" or "hf".
        drop: Features to leave out instead of being refused for them.
        verify: Check the export against the source before it is published.
        dry_run: Make every check that needs no weights, and write nothing.
        force: Replace an earlier export.
        skip_unchanged: Do nothing if the output's manifest shows the same inputs and options.
        threads: Default: by the cores and memory that this process may use.
        ray: The address of a Ray cluster to do the work.
        progress: Called with the bytes written and the bytes in all.
        **options: The target's own, named as their flags are: `dtype`, `tp`, `parallel_embedding`, ...
    """
    started = time.perf_counter()
    exporter = registry.exporter(target)
    parsed = parse_options(exporter, options)
    if threads is not None and threads < 1:
        raise InputError(f"--threads must be 1 or more, not {threads}.")
    dropped = feature_names(drop)
    destination = destination_for(out, single_file=exporter.suffix is not None, verify=verify)
    stream = stream or dry_run or ray is not None or "://" in str(out)
    model = drop_features(as_model(source, tokenizer, lora, overrides, stream), dropped)
    model = stopping_at_end_token(exporter.prepare(model, parsed))
    caveats = judge(model, exporter, parsed)
    warnings = [*model.warnings, *caveats, *vocabulary_warnings(model)]
    plan = exporter.plan(model, parsed, destination.name)
    if exporter.suffix is None:
        plan = with_source_files(plan, model, parsed.include)
    if target in registry.TARGETS:  # Another package's target may mean to write only a part of the model.
        refuse_unused(model, plan, target)
        warnings += text_warnings(model, plan)
    job = _job(model.origin, target, {**_flags(parsed), **plan.chosen}, dropped)
    manifest = Manifest(__version__, job, tuple(dict.fromkeys([*warnings, *plan.warnings])), files=())
    notes = [*plan.notes, *([NO_KERNELS] if kernels.PATHS == ("numpy",) else [])]

    current = destination.current() if skip_unchanged and not model.origin.in_memory else None
    if current and _is_same_job(current.job, job, parsed):
        status, manifest = "skipped", current
    else:
        destination.check(plan, force, [address for files in model.origin.files.values() for address in files])
        if dry_run:
            status, files = "planned", tuple(FileRecord(file.name, file.size) for file in plan.files)
            manifest = _warned(replace(manifest, files=files), filter(None, [destination.shortage(plan)]))
        else:
            status = "written"
            manifest = write(
                plan,
                destination,
                _warned(manifest, (warning for check in model.checks for warning in check())),
                schedule=_schedule(threads, ray, network="://" in f"{model.origin.source} {destination}"),
                key=None if model.origin.in_memory else _resume_key(manifest, plan),
                progress=progress,
                approve=_verifier(model, target) if verify else None,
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
        verified=verify and status == "written",
        seconds=round(time.perf_counter() - started, 3),
        depth=model.depth,
    )


def _flags(options: Options) -> dict[str, Any]:
    """The value of each of the target's flags, by the flag's name."""
    return {flag.name: getattr(options, flag.name) for flag in dataclasses.fields(options)}


def _is_same_job(stored: Job, job: Job, options: Options) -> bool:
    """Whether an earlier export did what `job` asks for.

    A manifest lacks the options that its target gained later. Such an option matches as long as it is at its default,
    so the default of a new option must keep the bytes that the target wrote without it.
    """
    defaults = _flags(type(options)())
    changed = {name for name, value in _flags(options).items() if value != defaults[name]}
    at_default = {name: value for name, value in job.options.items() if name not in changed}
    return replace(stored, options={**at_default, **stored.options}) == job


def _job(origin: Origin, target: str, options: Mapping[str, Any], drop: tuple[str, ...]) -> Job:
    def described(role: str, address: str | None) -> Input | None:
        if address is None:
            return None
        files = sorted((name.replace("\\", "/").rpartition("/")[2], mark) for name, mark in origin.files[role].items())
        return Input(address, hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32])

    options, overrides = json.loads(json.dumps([options, origin.overrides], default=str))  # as a manifest reads back
    source = described("source", origin.source) or Input(None, None)
    lora, tokenizer = described("lora", origin.lora), described("tokenizer", origin.tokenizer)
    return Job(target, options, source, lora, tokenizer, overrides, drop)


def _resume_key(manifest: Manifest, plan: Plan) -> str:
    """Covers the job and the release; and the layout, so that a receipt is never matched to other bytes."""
    layout = [(file.name, file.offsets) for file in plan.files]
    return hashlib.sha256(manifest.to_bytes() + json.dumps(layout).encode()).hexdigest()


def _warned(manifest: Manifest, warnings: Iterable[str]) -> Manifest:
    return replace(manifest, warnings=(*manifest.warnings, *warnings))


def _schedule(threads: int | None, ray: str | None, network: bool) -> Schedule:
    if ray is None:
        return on_threads(threads, network)
    from ..jobs.ray_schedule import on_ray

    return on_ray(ray)


def _verifier(model: Model, target: str) -> Callable[[Location], None]:
    from .verifying import verify_staged

    def approve(staged: Location) -> None:
        verify_staged(staged, model, target)

    return approve

"""`export`: plan a model for a target, and write the plan."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from ..common.coded import code_of
from ..common.texts import Texts
from ..exporters.schemes import AUTO
from ..jobs.destinations import destination_for
from ..jobs.destinations.image_options import ImageOptions
from ..jobs.writer import Progress
from ..runtime_formats.manifest import FileRecord, Manifest
from . import registry
from .export_steps import ExportJob, Request, plan_job, reusable_output, settle_output, write_job
from .loading import Adapters, PathLike, as_model
from .planning import feature_names, parse_options
from .provenance import checked_labels
from .resources import Resources
from .strictness import Strictness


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
    figures: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """What verification measured: those of the logits step in a `VerificationReport`."""
    choice: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The scheme that `quant="auto"` chose for each matrix, or "floats"."""
    digest: str | None = None
    """That of the image, for an output in a registry."""

    @property
    def warning_codes(self) -> tuple[str, ...]:
        return tuple(map(code_of, self.warnings))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def to_dict(self) -> dict[str, Any]:
        files = tuple(map(structs.asdict, self.files))
        return {**dataclasses.asdict(self), "files": files, "size": self.size, "warning_codes": self.warning_codes}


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
    verify_text: Texts | None = None,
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
    oci_format: str | None = None,
    oci_base: str | None = None,
    oci_platform: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ExportReport:
    """Write a model for a target. The output appears whole or not at all.

    Args:
        source: A model from `load`, or anything that `load` takes, with its `tokenizer`, `lora`, `overrides`,
            `config` and `stream`.
        out: A folder or a file, as the target has it; local, s3:// or oci://.
        target: "trtllm", "opennmt", "yalm", "onnx", "hf" or "gguf".
        drop: Features to leave out instead of being refused for them.
        verify: Check the export against the source before it is published.
        max_kl, verify_text: As for `verify`. Each turns `verify` on. `max_kl` is also a budget for
            `quant="auto"`.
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
        oci_format, oci_base, oci_platform: For an output in a registry: "image" or "modelpack"; an image to put the
            layers on; and its platform, such as "linux/arm64".
        progress: Called with the bytes written and the bytes in all. Its method `calibrating`, if it has one, is
            called with the layers measured and the layers in all.
        **options: The target's own, named as their flags are: `dtype`, `tp`, `parallel_embedding`, ...
            `calibrate` takes a file or a list of texts.
    """
    started = time.perf_counter()
    exporter = registry.exporter(target)
    gate = None
    if verify or max_kl is not None or verify_text is not None:
        from ..verification.gate import checked_gate

        if str(options.get("quant")).lower() == AUTO and max_kl is not None and verify_text is None:
            from ..calibration.sample import HELD_OUT

            verify_text = HELD_OUT
        gate = checked_gate(max_kl, verify_text)
    image = ImageOptions(oci_format, oci_base, oci_platform)
    request = Request(
        exporter=exporter,
        options=parse_options(exporter, options),
        resources=Resources.of(threads, max_memory, ray),
        strictness=Strictness.of(strict, allow),
        labels=checked_labels(label),
        dropped=feature_names(drop),
        destination=destination_for(out, exporter.suffix, gate is not None, image),
        image=image,
        gate=gate,
        sha256=sha256,
        dry_run=dry_run,
    )
    stream = stream or dry_run or ray is not None or "://" in str(out)
    job = plan_job(as_model(source, tokenizer, lora, overrides, config, stream), request)
    settle_output(job)
    if skip_unchanged and (earlier := reusable_output(job)):
        return report(job, earlier, "skipped", started)
    manifest = write_job(job, force, progress)
    return report(job, manifest, "planned" if dry_run else "written", started)


def report(job: ExportJob, manifest: Manifest, status: str, started: float) -> ExportReport:
    """`manifest` is that of the output, which may be an earlier job's."""
    verified = job.request.gate is not None and not job.request.dry_run
    return ExportReport(
        status=status,
        target=job.request.exporter.name,
        output=str(job.destination),
        options=job.manifest.job.options,
        files=manifest.files,
        warnings=manifest.warnings,
        notes=(*job.plan.notes, *job.notes),
        usage=tuple(job.destination.usage(job.plan)),
        verified=verified,
        seconds=round(time.perf_counter() - started, 3),
        depth=job.model.depth,
        digest=None if status == "planned" else job.destination.digest,
        labels=job.request.labels,
        choice=manifest.choice,
        figures=manifest.verification.figures if verified and manifest.verification else {},
    )

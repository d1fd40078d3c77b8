"""`verify`: prove an export against its manifest and its source, on a CPU and in blocks of rows."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from ..app.loading import PathLike, as_model
from ..app.planning import drop_features, feature_names
from ..canonical.model import Model
from ..common.errors import InputError
from ..jobs.threads import MOST_THREADS, usable_cores
from ..runtime_formats.manifest import Job, Manifest, read_manifest
from ..storage.location import Location
from ..storage.resolve import locate
from .checksums import check_checksums
from .comparison import check_values, expect
from .logits import check_logits
from .reference import Reference, transformers_reference
from .report import STEPS, FailedVerificationError, Step, VerificationReport, judged
from .structure import check_structure, target_of
from .tokens import check_tokens

__all__ = ["VerificationReport", "verify", "verify_staged"]


def verify(
    out: PathLike | Location,
    source: Any = None,
    *,
    tokenizer: Any = None,
    lora: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    checksums_only: bool = False,
    reference: str = "numpy",
) -> VerificationReport:
    """Check an export's checksums, structure, values, logits and tokens.

    Args:
        out: The folder or file of an export, by weightcast or another tool.
        source: A model from `load`, or anything that `load` takes. It, `tokenizer`, `lora`, `overrides` and `drop`
            default to what the manifest records.
        checksums_only: Compare the files with the manifest, and no more.
        reference: What computes the source's logits: "numpy", or "transformers".

    Raises:
        VerificationError: If a step fails. Its `report` has all that was found.
    """
    if reference not in ("numpy", "transformers"):
        raise InputError(f"--reference must be numpy or transformers, not {reference}.")
    with _Run(out if isinstance(out, Location) else locate(out, stream=True)) as run:
        manifest = run.check_manifest(required=checksums_only)
        job = manifest.job if manifest else None
        if checksums_only:
            return run.finish("only the checksums were asked for")
        try:
            model = _load_source(source, job, tokenizer, lora, overrides)
        except _NoSourceError as error:
            run.check(None)
            return run.finish(str(error))
        dropped = drop_features(model, feature_names(drop) or (job.drop if job else ()))
        run.check(dropped, transformers_reference(model) if reference == "transformers" else None)
        return run.finish()


def verify_staged(staged: Location, source: Model, target: str) -> VerificationReport:
    """For `export --verify`. `source` is the model that the exporter was given."""
    with _Run(staged, target) as run:
        run.check_manifest()
        run.check(source)
        return run.finish()


class _NoSourceError(Exception):
    pass


def _load_source(
    source: Any, job: Job | None, tokenizer: Any, lora: PathLike | None, overrides: Mapping[str, Any] | None
) -> Model:
    if job and not isinstance(source, Model):
        tokenizer = job.tokenizer.path if tokenizer is None and job.tokenizer else tokenizer
        lora = job.lora.path if lora is None and job.lora else lora
        overrides = {**job.overrides, **(overrides or {})}
    if source is None:
        if job is None or job.source.path is None:
            raise _NoSourceError("no source is recorded; give it with --source")
        source = job.source.path
        if os.path.isabs(source) and not os.path.exists(source):
            raise _NoSourceError(f"the source is no longer at {source}; give it with --source")
    return as_model(source, tokenizer, lora, overrides)


class _Run:
    """The steps of one verification, as far as they have come."""

    def __init__(self, location: Location, target: str | None = None) -> None:
        if not location.is_dir() and not location.is_file():
            raise InputError(f"{location} does not exist. Give the folder or the file of an export.")
        self._location, self._target, self._started = location, target, time.perf_counter()
        self._pool: Executor = ThreadPoolExecutor(min(usable_cores(), MOST_THREADS), "weightcast")
        self._steps: dict[str, Step] = {}
        self._source: str | None = None
        self._warnings: tuple[str, ...] = ()

    def __enter__(self) -> _Run:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def check_manifest(self, required: bool = False) -> Manifest | None:
        try:
            manifest = read_manifest(self._location)
        except InputError as error:
            self._steps["checksums"] = judged("", [str(error)])
            return None
        if manifest:
            self._target = manifest.job.target
            self._steps["checksums"] = check_checksums(self._location, manifest, self._pool)
        elif required:
            raise InputError(f"{self._location} has no manifest, so no checksums. Verify it with --source instead.")
        else:
            self._steps["checksums"] = Step("not checked", "there is no manifest")
        return manifest

    def check(self, source: Model | None, reference: Reference | None = None) -> None:
        self._target = self._target or target_of(self._location)
        self._source = source.origin.source if source else None
        self._steps["structure"], export = check_structure(self._location, self._target, source, self._pool)
        self._warnings = export.model.warnings if export else ()
        if export and source:
            expectation = expect(source, export)
            self._steps["values"] = check_values(export, expectation, self._pool)
            self._steps["logits"] = check_logits(export, expectation, reference, self._pool)
            self._steps["tokens"] = check_tokens(export, source)

    def finish(self, why_not: str = "the export cannot be read") -> VerificationReport:
        steps = {name: self._steps.get(name, Step("not checked", why_not)) for name in STEPS}
        seconds = round(time.perf_counter() - self._started, 3)
        report = VerificationReport(str(self._location), self._target, self._source, steps, self._warnings, seconds)
        if not report.ok:
            raise FailedVerificationError(report)
        return report

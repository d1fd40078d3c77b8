"""`verify`: find an export and its source, and prove the one against the other."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..canonical.model import DecoderModel, Model
from ..common.errors import InputError
from ..common.texts import Texts
from ..readers.hf.text_model import text_model_of
from ..runtime_formats.manifest import Job, read_manifest
from ..storage.location import Location
from ..storage.resolve import locate
from ..verification.gate import Gate, checked_gate
from ..verification.memory import Room, needs_to_verify
from ..verification.report import FailedVerificationError, VerificationReport
from ..verification.rounding_rules import RULES
from ..verification.run import Readers, Verification
from ..verification.transformers_reference import transformers_reference
from . import registry
from .calibrating import Measuring
from .loading import Adapters, PathLike, as_model, layout_of, load
from .planning import drop_features, feature_names, parse_options, plan_export
from .provenance import flags_of, job_of
from .resources import Resources
from .strictness import Strictness

_READERS = Readers(layout_of, load, text_model_of)


def verify(
    out: PathLike | Location,
    source: Any = None,
    *,
    tokenizer: Any = None,
    lora: Adapters = None,
    overrides: Mapping[str, Any] | None = None,
    config: Any = None,
    drop: Iterable[str] = (),
    rounding: str | None = None,
    checksums_only: bool = False,
    reference: str = "numpy",
    max_kl: float | None = None,
    verify_text: Texts | None = None,
    max_memory: int | str | None = None,
    strict: bool = False,
    allow: Iterable[str] = (),
) -> VerificationReport:
    """Check an export's checksums, structure, values, logits and tokens.

    Args:
        out: The folder or file of an export, by weightcast or another tool.
        source: A model from `load`, or anything that `load` takes. It, `tokenizer`, `lora`, `overrides`, `config`
            and `drop` default to what the manifest records.
        rounding: The method that chose its codes: "nearest", "search" or "gptq". The default is the manifest's.
        checksums_only: Compare the files with the manifest, and no more.
        reference: What computes the source's logits: "numpy", or "transformers".
        max_kl: Fail if the KL divergence from the source is above this.
        verify_text: A file or a list of texts to measure that on, and the perplexity before and after.
        max_memory: A size such as "512MB" to stay within, or else to refuse at once.
        strict: Fail also for a warning, a known limit, and whatever could not be checked.
        allow: The codes of those that `strict` accepts.

    Raises:
        VerificationError: If a step fails. Its `report` has all that was found.
    """
    if reference not in ("numpy", "transformers"):
        raise InputError(f"--reference must be numpy or transformers, not {reference}.")
    if rounding not in (None, *RULES):
        raise InputError(f"--rounding must be nearest, search or gptq, not {rounding}.")
    gate, strictness = checked_gate(max_kl, verify_text), Strictness.of(strict, allow)
    resources = Resources.of(None, max_memory, None)
    location = out if isinstance(out, Location) else locate(out, stream=True)
    job = _recorded_job(location)
    is_recorded = source is None and not lora and tokenizer is None
    model, refusal = None, None
    why_not = "only the checksums were asked for"
    if not checksums_only:
        try:
            model = _load_source(source, job, tokenizer, lora, overrides, config)
        except _NoSourceError as error:
            why_not = str(error)
        except InputError as error:
            if not is_recorded or overrides or config:
                raise
            why_not, refusal = "the source cannot be read", str(error)
    if isinstance(model, DecoderModel) and model.tokenizer:
        gate.check_source(model)  # So that the tokenizer counts as held.
    needs = needs_to_verify(model, gate.text is not None, reference == "transformers")
    room = Room(resources.threads_for(needs, "Verifying this export"), resources.spare_memory)
    with Verification(location, _READERS, gate, room) as run:
        run.check_manifest(required=checksums_only)
        if checksums_only:
            return strictness.judged(run.finish(why_not), caveats=True, steps=["checksums"])
        if model is None:
            run.check(None)
            if refusal:
                run.fail_for_the_source(refusal)
            return strictness.judged(run.finish(why_not), caveats=True)
        features = feature_names(drop) or (job.drop if job else ())
        dropped = drop_features(model, features)
        run.check(dropped, transformers_reference(model) if reference == "transformers" else None, features, rounding)
        try:
            report = run.finish()
        except FailedVerificationError as error:
            if job and is_recorded and not error.report.steps["checksums"].failures and _inputs_have_changed(job):
                raise FailedVerificationError(_blaming_the_source(error.report)) from None
            raise
        return strictness.judged(report, caveats=True)


def _recorded_job(location: Location) -> Job | None:
    """A manifest that cannot be read fails the first step."""
    if not location.is_dir() and not location.is_file():
        raise InputError(f"{location} does not exist. Give the folder or the file of an export.")
    with suppress(InputError):
        manifest = read_manifest(location)
        return manifest.job if manifest else None
    return None


def _inputs_have_changed(job: Job) -> bool:
    """Planning the job again opens the files that the export opened, so their identities can be compared."""
    with suppress(InputError, _NoSourceError):
        exporter = registry.exporter(job.target)
        model = drop_features(_load_source(None, job, None, None, None, None), job.drop)
        flags = {name: job.options.get(name) for name in flags_of(exporter.options())}
        options = parse_options(exporter, flags)
        plan_export(Measuring(model, options).model, exporter, options, f"model{exporter.suffix or ''}")
        now = job_of(model.origin, job.target, job.options, job.drop)
        return _identities(now) != _identities(job)
    return False


def _identities(job: Job) -> list[str | None]:
    return [each.identity for each in (job.source, job.lora, *job.more_loras, job.tokenizer, job.config) if each]


def _blaming_the_source(report: VerificationReport) -> VerificationReport:
    cause = (
        f"{report.output} is as it was written, but its source {report.source}, or its adapter or tokenizer, has "
        "changed since. Export it again, or give what it was made from with --source."
    )
    steps = {name: replace(step, failures=(cause,)) if step.failures else step for name, step in report.steps.items()}
    return replace(report, steps=steps)


def verify_staged(staged: Location, source: Model, target: str, gate: Gate, resources: Resources) -> VerificationReport:
    """For `export --verify`. `source` is the model that the exporter was given."""
    threads = needs_to_verify(source, gate.text is not None).threads_within(resources.spare_memory(), resources.cores)
    with Verification(staged, _READERS, gate, Room(threads, resources.spare_memory), target) as run:
        run.check_manifest()
        run.check(source)
        return run.finish()


class _NoSourceError(Exception):
    pass


def _load_source(
    source: Any, job: Job | None, tokenizer: Any, lora: Adapters, overrides: Mapping[str, Any] | None, config: Any
) -> Model:
    if job and not isinstance(source, Model):
        tokenizer = job.tokenizer.path if tokenizer is None and job.tokenizer else tokenizer
        lora = lora or [each.path for each in (job.lora, *job.more_loras) if each and each.path]
        config = job.config.path if config is None and job.config else config
        overrides = {**job.overrides, **(overrides or {})}
    if source is None:
        if job is None or job.source.path is None:
            raise _NoSourceError("no source is recorded; give it with --source")
        source = job.source.path
        if os.path.isabs(source) and not os.path.exists(source):
            raise _NoSourceError(f"the source is no longer at {source}; give it with --source")
    for flag, given in (("--lora", lora), ("--tokenizer", tokenizer), ("--config", config)):
        for path in given if isinstance(given, list) else [given]:
            if job and isinstance(path, str) and path in job.paths and os.path.isabs(path) and not os.path.exists(path):
                raise InputError(f"The export was made with a {flag} that is no longer at {path}. Give it with {flag}.")
    return as_model(source, tokenizer, lora, overrides, config)

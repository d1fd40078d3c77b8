"""One verification: its steps in order, under the rules of the export's target."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from ..canonical.model import ByNameModel, DecoderModel, Model
from ..common.errors import InputError
from ..runtime_formats.manifest import Manifest, read_manifest
from ..runtime_formats.quantized import without_losses
from ..storage.location import Location
from ..storage.stopping import worker_pool
from .by_name import check_by_name, is_text_model_of
from .checksums import check_checksums
from .export import Export
from .gate import Gate
from .logits import check_logits
from .memory import Room
from .other_parts import opened, with_other_parts
from .report import STEPS, FailedVerificationError, Step, VerificationReport, described, judged
from .rules import TargetRules
from .structure import check_structure
from .targets import DEFAULT_RULES, recognised_target, rules_of
from .tokens import check_tokens
from .transformers_reference import Reference
from .values import check_values, expect


class Readers(NamedTuple):
    """The installed readers of sources, other packages' included."""

    layout_of: Callable[[Location], str | None]
    load: Callable[[Location], Model]
    text_model_of: Callable[[Model], Model]


class Verification:
    """The steps of one verification, as far as they have come."""

    def __init__(self, location: Location, readers: Readers, gate: Gate, room: Room, target: str | None = None) -> None:
        self._location, self._target, self._started = location, target, time.perf_counter()
        self._readers, self._gate, self._room = readers, gate, room
        self._resources = ExitStack()
        self._pool: Executor = self._resources.enter_context(worker_pool(room.threads))
        self._steps: dict[str, Step] = {}
        self._source: str | None = None
        self._compared_with: str | None = None
        self._manifest: Manifest | None = None
        self._warnings: tuple[str, ...] = ()

    def __enter__(self) -> Verification:
        return self

    def __exit__(self, *error: Any) -> None:
        self._resources.__exit__(*error)

    def check_manifest(self, required: bool = False) -> None:
        try:
            manifest = read_manifest(self._location)
        except InputError as error:
            self._steps["checksums"] = judged("", [str(error)])
            return
        if manifest:
            self._manifest, self._target = manifest, manifest.job.target
            self._steps["checksums"] = check_checksums(self._location, manifest, self._pool)
        elif required:
            raise InputError(f"{self._location} has no manifest, so no checksums. Verify it with --source instead.")
        else:
            self._steps["checksums"] = Step("not checked", "there is no manifest")

    def check(
        self,
        source: Model | None,
        reference: Reference | None = None,
        dropped: Sequence[str] = (),
        rounding: str | None = None,
    ) -> None:
        """Every step after the checksums. Without a source, that is the structure alone."""
        target = self._target = self._target or self._detect_target()
        self._source = source.origin.source if source else None
        self._compared_with = described(source.origin, dropped) if source else None
        steps, pool, rules = self._steps, self._pool, self._rules(target)
        if rules is None:
            steps["structure"] = Step("not checked", f"no reader is installed for the target {target}")
            return
        if rules.check_adapter:
            found, served = rules.check_adapter(self._location, source)
            steps |= found
            if source and served:
                adapted = Export(self._location, served)
                steps["logits"] = check_logits(
                    adapted, None, expect(source.as_whole(), adapted, rules), reference, self._gate, pool, self._room
                )
            return
        steps["structure"], export = check_structure(
            self._location, self._manifest, target, rules, source, self._readers.load, pool
        )
        export = export and replace(export, rounding=rounding)
        self._warnings = without_losses(export.model.warnings) if export else ()
        if export and isinstance(source, DecoderModel) and source.pooling:
            export = replace(export, model=opened(export.model))
        elif export and isinstance(source, ByNameModel) and rules.takes_the_decoder:
            source = opened(source)
            reference = reference and reference._replace(model=source)
        if export and source and is_text_model_of(export, source):
            source = self._readers.text_model_of(source)
            reference = reference and reference._replace(model=source)
        if export and isinstance(export.model, DecoderModel) and isinstance(source, DecoderModel):
            expectation = expect(source, export, rules)
            values, is_exact = check_values(export, rules, expectation, pool)
            steps["values"] = with_other_parts(values, export, source, rules)
            steps["logits"] = check_logits(
                export, rules.runtime, expectation, reference, self._gate, pool, self._room, is_exact
            )
            steps["tokens"] = check_tokens(export, source, rules.check_tokens)
        elif export and isinstance(source, ByNameModel) and self._was_modelled_then(export, source):
            why_not = f"what it was made from is now known by name only: {source.reason.rstrip('.')}"
            steps |= dict.fromkeys(("values", "logits", "tokens"), Step("not checked", why_not))
            if not (source.checkpoint and source.checkpoint.config.get("auto_map")):  # Earlier releases ignored that.
                self.fail_for_the_source(source.reason)
        elif export and source:
            steps |= check_by_name(export, source, reference, pool)

    def fail_for_the_source(self, cause: str) -> None:
        """The recorded source is there but cannot be compared, which must not look like a pass."""
        fault = (
            f"What {self._location} was made from cannot be read: {cause.rstrip('.')}. Or give a sound copy with "
            "--source, or compare nothing with --checksums-only."
        )
        self._steps["values"] = judged("", [fault])

    def finish(self, why_not: str = "the export cannot be read") -> VerificationReport:
        steps = {name: self._steps.get(name, Step("not checked", why_not)) for name in STEPS}
        steps["logits"] = self._gate.judged(steps["logits"])
        seconds = round(time.perf_counter() - self._started, 3)
        report = VerificationReport(
            str(self._location), self._target, self._source, steps, self._warnings, seconds, self._compared_with
        )
        if not report.ok:
            raise FailedVerificationError(report)
        return report

    def _was_modelled_then(self, export: Export, source: ByNameModel) -> bool:
        """Whether the release that wrote the export read its recorded source as a family's model."""
        is_recorded = self._manifest is not None and self._manifest.job.source.path == source.origin.source
        return is_recorded and isinstance(export.model, DecoderModel)

    def _detect_target(self) -> str:
        """For an export without a manifest."""
        location = self._location
        if target := recognised_target(location) or self._readers.layout_of(location):
            return target
        raise InputError(f"{location} is not an export. Give the folder or the file that `weightcast export` wrote.")

    def _rules(self, target: str) -> TargetRules | None:
        """Another package's target has the rules of the layout that it writes. None if nothing can read that."""
        if rules := rules_of(target):
            return rules
        layout = self._readers.layout_of(self._location)
        return (rules_of(layout) or DEFAULT_RULES) if layout else None

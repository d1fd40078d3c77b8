"""What `verify` found, and its JSON."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..canonical.model import Origin
from ..common.coded import code_of
from ..common.errors import VerificationError

STEPS = ("checksums", "structure", "values", "logits", "tokens")
Status = Literal["passed", "failed", "reported", "not checked"]
_MOST_FAILURES = 12


@dataclass(frozen=True)
class Step:
    status: Status
    """ "reported" is for figures that are not judged."""
    summary: str
    failures: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    """Where the target is known to differ from the source."""
    not_checked: tuple[str, ...] = ()
    figures: Mapping[str, float] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "summary": self.summary,
            "failures": self.failures,
            "limits": self.limits,
            "not_checked": self.not_checked,
            "figures": dict(self.figures),
        }


def judged(summary: str, failures: Iterable[str], **details: Any) -> Step:
    """A step that passes with `summary` unless there are failures."""
    found = list(failures)
    if not found:
        return Step("passed", summary, **details)
    more = [f"{len(found) - _MOST_FAILURES} more are not shown."] if len(found) > _MOST_FAILURES else []
    return Step("failed", counted(len(found), "fault"), (*found[:_MOST_FAILURES], *more), **details)


def first_difference(ours: Iterable[object], theirs: Iterable[object], whose: str = "the source's") -> str | None:
    for index, (got, wanted) in enumerate(itertools.zip_longest(ours, theirs)):
        if got != wanted:
            return f"{index} is {got!r}, but {whose} is {wanted!r}."
    return None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def described(origin: Origin, dropped: Iterable[str] = ()) -> str:
    """A source and what was applied to it, which a manifest may have asked for unseen."""
    changes = [f"the adapter {adapter} merged" for adapter in origin.loras]
    if origin.config:
        changes.append(f"the config of {origin.config}")
    if origin.tokenizer:
        changes.append(f"the tokenizer of {origin.tokenizer}")
    changes += [f"--set {key}={json.dumps(value, default=str)}" for key, value in origin.overrides.items()]
    changes += [f"--drop {feature}" for feature in dropped]
    source = origin.source or "a model in memory"
    return f"{source}, with {', '.join(changes)}" if changes else source


@dataclass(frozen=True)
class VerificationReport:
    output: str
    target: str | None
    source: str | None
    steps: Mapping[str, Step]
    """By the names of `STEPS`, in that order."""
    warnings: tuple[str, ...]
    seconds: float
    compared_with: str | None = None
    """The source and all that was applied to it, in words. None if there was no source."""

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[str]:
        return [failure for step in self.steps.values() for failure in step.failures]

    def to_dict(self) -> dict[str, Any]:
        return {
            "output": self.output,
            "target": self.target,
            "source": self.source,
            "compared_with": self.compared_with,
            "steps": {name: step.to_dict() for name, step in self.steps.items()},
            "warnings": self.warnings,
            "warning_codes": [code_of(warning) for warning in self.warnings],
            "seconds": self.seconds,
        }


class FailedVerificationError(VerificationError):
    """Carries the whole report."""

    def __init__(self, report: VerificationReport) -> None:
        super().__init__(report)  # as the one argument, so that the error can be pickled
        self.report = report

    def __str__(self) -> str:
        failed = {name: step for name, step in self.report.steps.items() if step.failures}
        return f"Verification failed ({', '.join(failed)}): {self.report.failures[0]}"

"""`--strict` and `--allow`: warnings become refusals, and what `verify` could not check becomes a failure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..common.coded import Coded, code_of
from ..common.errors import InputError

if TYPE_CHECKING:
    from ..verification.report import Step, VerificationReport


@dataclass(frozen=True)
class Strictness:
    strict: bool = False
    allowed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, strict: bool, allow: Iterable[str]) -> Strictness:
        """One code may stand for a list of one."""
        return cls(strict, frozenset([allow] if isinstance(allow, str) else allow))

    def refuse(self, warnings: Iterable[str]) -> None:
        if found := self._objections(warnings):
            accept = " ".join(f"--allow {code}" for code in dict.fromkeys(map(code_of, found)))
            raise InputError(f"--strict refuses this: {' '.join(found)} To accept it, add {accept}.")

    def judged(self, report: VerificationReport, caveats: bool, steps: Sequence[str] = ()) -> VerificationReport:
        """The report, or its error if one of `steps`, by default any, left something unchecked.

        With `caveats`, its warnings and known limits count too. An export has answered for those before it wrote.
        """
        from ..verification.report import STEPS, FailedVerificationError

        failed = {}
        for name in (steps or STEPS) if self.strict else ():
            step = report.steps[name]
            doubts = _unchecked(name, step)
            if caveats:
                doubts += [each if isinstance(each, Coded) else Coded("known-limit", each) for each in step.limits]
                doubts += report.warnings if name == "structure" else ()
            if found := self._objections(doubts):
                failures = (f"--strict: {doubt} To accept it, add --allow {code_of(doubt)}." for doubt in found)
                failed[name] = replace(step, status="failed", failures=(*step.failures, *failures))
        if failed:
            raise FailedVerificationError(replace(report, steps={**report.steps, **failed}))
        return report

    def _objections(self, warnings: Iterable[str]) -> list[str]:
        return [warning for warning in warnings if self.strict and code_of(warning) not in self.allowed]


def _unchecked(name: str, step: Step) -> list[str]:
    whole = [f"The step {name} was not checked: {step.summary}."] if step.status == "not checked" else []
    parts = [f"Not checked: {part}" for part in step.not_checked]
    return [Coded(f"unchecked-{name}", message) for message in (*whole, *parts)]

"""The gate on quality: a bound on the KL divergence, and the text that it is measured on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ..canonical.model import DecoderModel, Model
from ..common.errors import InputError
from ..common.texts import Texts, text_source
from ..engines.forward.rounded import rounding_hooks
from ..engines.forward.weights import Hooks
from ..engines.user_text import UserText
from ..runtime_formats.manifest import Verified
from .report import Step, VerificationReport
from .text_scoring import Run, TextScore, score_text, sequences_to_score


@dataclass(frozen=True)
class Gate:
    max_kl: float | None = None
    text: UserText | None = None
    """To score in place of the built-in prompt."""

    @property
    def is_set(self) -> bool:
        return self.max_kl is not None or self.text is not None

    def check_source(self, source: Model) -> list[str]:
        """Refuse what could only fail once the export is written. Returns notes on what will not be measured."""
        if not isinstance(source, DecoderModel):
            cause = "weightcast cannot run this model, which it knows by name only"
            if self.max_kl is not None:
                raise InputError(
                    f"--max-kl cannot be measured: {cause}. Leave it out, and then have transformers measure it, "
                    f"with `weightcast verify OUT --reference transformers --max-kl {self.max_kl:g}`."
                )
            return [f"{self.text} is not scored: {cause}."] if self.text else []
        if self.text:
            sequences_to_score(self.text, source.require_tokenizer(self.text.flag), source.config.context)
        return []

    def record(self, report: VerificationReport) -> Verified:
        """What the manifest keeps of a verification that passed."""
        figures = {name: value for name, value in report.steps["logits"].figures.items() if math.isfinite(value)}
        steps: dict[str, str] = {name: step.status for name, step in report.steps.items()}
        text_sha256 = self.text.sha256() if self.text and "tokens" in figures else None
        return Verified(steps, figures, self.max_kl, text_sha256)

    def score(self, source: DecoderModel, export: DecoderModel, threads: int) -> TextScore:
        assert self.text
        context = min(source.config.context, export.config.context)
        sequences = sequences_to_score(self.text, source.require_tokenizer(self.text.flag), context)
        return score_text(sequences, Run(source, Hooks()), Run(export, rounding_hooks(export)), threads)

    def scored(self, step: Step, source: DecoderModel, export: DecoderModel, threads: int) -> Step:
        """The logits step, with the figures of the user's text in place of the prompt's."""
        if self.text is None or not step.figures:
            return step
        score = self.score(source, export, threads)
        before, after = score.perplexities
        scored = f"{score.tokens:,} tokens of {self.text.name}"
        summary = f"{score.distance}, perplexity {before:.5g} to {after:.5g} ({scored})"
        perplexities = {"perplexity_before": before, "perplexity_after": after, "tokens": score.tokens}
        figures = score.distance._asdict() | perplexities
        return replace(step, summary=step.summary if step.failures else summary, figures=figures)

    def judged(self, step: Step) -> Step:
        """The logits step, failed if it does not show that the export is within the bound."""
        if self.text is not None and "perplexity_after" not in step.figures and not step.failures:
            unscored = f"{self.text}, as weightcast could not run both models itself."
            step = replace(step, not_checked=(*step.not_checked, unscored))
            if self.max_kl is not None:
                fault = f"--max-kl was to be measured on {unscored}"
                return replace(step, status="failed", failures=(fault,))
        if self.max_kl is None or step.failures:
            return step
        divergence = step.figures.get("kl_divergence")
        if divergence is None:
            fault = f"--max-kl needs logits, and there are none: {step.summary}."
        elif divergence <= self.max_kl:
            return replace(step, status="passed")
        else:
            fault = (
                f"The KL divergence from the source is {divergence:.3g}, above --max-kl {self.max_kl:g}. "
                "Choose a scheme or a dtype with more bits, or raise the bound."
            )
        return replace(step, status="failed", failures=(fault,))


def checked_gate(max_kl: float | None, given: Texts | None) -> Gate:
    """Refuses a bad bound or file at once, before an export is written for nothing."""
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise InputError(f"--max-kl must be a number of 0 or more, such as 0.01, not {max_kl}.")
    return Gate(max_kl, None if given is None else checked_text(given, "--verify-text"))


def checked_text(given: Texts, flag: str) -> UserText:
    text = UserText(text_source(given, flag), flag)
    if text.is_empty():
        raise InputError(f"{text} is empty. Give it a few sentences or more.")
    return text

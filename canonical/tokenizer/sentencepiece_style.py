"""A tokenizer.json in sentencepiece's own terms, for the formats that store it so."""

from __future__ import annotations

from collections.abc import Iterable

from .spec import Spec, steps


def scores_of_merges(merges: Iterable[tuple[str, str]]) -> dict[str, float]:
    """Sentencepiece first joins the neighbours that give the piece of highest score."""
    scores: dict[str, float] = {}
    for left, right in merges:
        scores.setdefault(left + right, -float(len(scores)))
    return scores


def leading_space(spec: Spec) -> bool:
    return any(
        step.get("type") == "Prepend"
        or (
            step.get("type") == "Metaspace"
            and step.get("prepend_scheme") != "never"
            and step.get("add_prefix_space", True)
        )
        for stage in ("normalizer", "pre_tokenizer")
        for step in steps(spec.get(stage))
    )

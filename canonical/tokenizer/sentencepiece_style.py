"""A tokenizer.json in sentencepiece's own terms, for the formats that store it so."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from ...common.coded import Coded
from . import build
from .spec import Spec, steps


class Scored(NamedTuple):
    scores: dict[str, float]
    joins_more: bool
    """Whether some token can be made of two that no merge joins. A tokenizer that was trained as BPE has such."""


def scores_of_merges(merges: Iterable[tuple[str, str]]) -> Scored:
    """Sentencepiece joins any neighbours that give a piece, and first those that give the one of highest score."""
    scores: dict[str, float] = {}
    listed = 0
    for left, right in merges:
        scores.setdefault(left + right, -float(len(scores)))
        listed += 1
    letters = {letter for token in scores if len(token) == 2 for letter in token}
    possible = sum(
        (token[cut:] in scores or token[cut:] in letters) and (token[:cut] in scores or token[:cut] in letters)
        for token in scores
        for cut in range(1, len(token))
    )
    return Scored(scores, possible > listed)


def joining_caveat(consumer: str) -> Coded:
    return Coded(
        "merges-approximated",
        f"{consumer} joins any two neighbours that make a token, and this tokenizer only those that its merges list. "
        "So it gives other ids for some words.",
    )


def splitting_off(pieces: Iterable[str]) -> build.Step:
    """The step that keeps sentencepiece's user-defined pieces whole, if the model also has `ignore_merges`."""
    escaped = (re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", piece) for piece in sorted(pieces, key=len, reverse=True))
    return build.isolate("|".join(escaped))


def pieces_split_off(step: build.Step) -> list[str]:
    """The inverse of `splitting_off`. Empty for any other step."""
    pattern = step.get("pattern", {}).get("Regex", "")
    pieces = [re.sub(r"\\(.)", r"\1", each) for each in re.findall(r"(?:\\.|[^\\|])+", pattern)]
    return pieces if splitting_off(pieces) == step else []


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

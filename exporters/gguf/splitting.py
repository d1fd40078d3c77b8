"""The name by which llama.cpp knows the way in which a byte-level tokenizer splits text into words."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...canonical.tokenizer import deepseek, kimi, scripts
from ...canonical.tokenizer.spec import steps
from ...common.errors import UnsupportedError

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_PUNCTUATION = "runs of punctuation"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PHRASE = r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"
_SPACES_BY_HALVES = "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s{1}"
_BY_PUNCTUATION = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)


def _by_letters(digits: str) -> str:
    return "|".join((_ENDINGS, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES))


def _by_case(digits: str, ending: str = "") -> str:
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}")
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


class Splitter(NamedTuple):
    name: str
    patterns: tuple[str, ...]
    """Each splits what those before it have left, as tokenizer.json spells them."""
    ignore_merges: bool = False
    """Whether a word that is a token is taken whole."""
    is_exact: bool = True
    """llama.cpp's regular expressions know the case of ASCII letters only."""
    cuts_before_numbers: bool = True
    """Whether llama.cpp ends a word where a number starts, as the patterns do, before it looks at the spaces there."""
    joins: tuple[str, str] | None = None
    """Where llama.cpp does not split though the patterns do, which shows only if a merge joins across that place.

    It is a pattern for such a merge, and the refusal's words for it.
    """


_DIGITS = ("[0-9] [0-9]", "splits digits singly under DeepSeek's pattern and yet merges some")
_CASES = (
    "[a-z] [A-Z]",
    "splits before a capital under a pattern like Kimi's and yet merges some with the letter before",
)


SPLITTERS = (
    Splitter("gpt-2", (_GPT2,)),
    Splitter("smollm", (r"\p{N}", _GPT2)),
    Splitter("falcon", (_PUNCTUATION, _GPT2, "[0-9][0-9][0-9]")),
    Splitter("llama-bpe", (_by_letters(r"\p{N}{1,3}"),), ignore_merges=True),
    Splitter("dbrx", (_by_letters(r"\p{N}{1,3}"),)),
    Splitter("qwen2", (_by_letters(r"\p{N}"),)),
    Splitter(
        "qwen35", (rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)
    ),
    Splitter("tekken", (_by_case(r"\p{N}"),), ignore_merges=True, is_exact=False),
    Splitter("gpt-4o", (_by_case(r"\p{N}{1,3}", f"{_ENDINGS}?"),), is_exact=False),
    Splitter("kimi-k2", (kimi.PATTERN,), is_exact=False, joins=_CASES),
    Splitter("bloom", (r" ?[^(\s|[.,!?…。，、।۔،])]+",)),
    Splitter(
        "deepseek-v3",
        (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _BY_PUNCTUATION),
    ),
    Splitter(
        "afmoe", (*scripts.THOUSANDS, scripts.OF_AFMOE, _BY_PUNCTUATION), is_exact=False, cuts_before_numbers=False
    ),
    Splitter(
        "youtu",
        (scripts.OF_YOUTU, _by_case(r"\p{N}", f"{_ENDINGS}?")),
        ignore_merges=True,
        is_exact=False,
        joins=_CASES,
    ),
    Splitter(
        "tiny_aya",
        (r"\d{1,3}(?=(?:\d{3})*\b)", _by_case(r"\p{N}{1,3}", f"{_ENDINGS}?")),
        is_exact=False,
        cuts_before_numbers=False,
        joins=_CASES,
    ),
    Splitter("seed-coder", (rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}",)),
    Splitter("jais-2", (_by_letters(r"\p{N}{1,3}").replace(r"\s+(?!\S)|\s+", _SPACES_BY_HALVES),)),
    Splitter(
        "exaone-moe", (rf"{_ENDINGS}|{_LEAD}{_PHRASE}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+",)
    ),
    Splitter("deepseek-llm", (*deepseek.LLM_PATTERNS, r"\p{N}+")),
    Splitter("deepseek-llm", (*deepseek.LLM_PATTERNS, r"\p{N}"), joins=_DIGITS),
    Splitter("deepseek-coder", (*deepseek.CODER_PATTERNS, r"\p{N}")),
)


def splitter_of(pipeline: dict[str, Any], origin: str) -> Splitter:
    """Of those with the same patterns, one that treats whole words alike is preferred."""
    patterns = tuple(_patterns(pipeline, origin))
    ignores = bool(pipeline["model"].get("ignore_merges"))
    if found := [each for each in SPLITTERS if _composed(each.patterns) == _composed(patterns)]:
        return max(found, key=lambda each: each.ignore_merges == ignores)
    described = " and then by ".join(patterns) or "nothing"
    raise unknown_to_llama_cpp(origin, f"splits text by {described:.600}")


def _composed(patterns: tuple[str, ...]) -> list[str]:
    """Copies of a pattern differ in whether its letters have been normalised."""
    return [unicodedata.normalize("NFC", pattern) for pattern in patterns]


def _patterns(pipeline: dict[str, Any], origin: str) -> Iterator[str]:
    is_spelled_in_bytes = False
    for step in steps(pipeline.get("pre_tokenizer")):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False} if not is_spelled_in_bytes:
                is_spelled_in_bytes = True
                yield from [_GPT2] if step.get("use_regex", True) else []
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _keeps_matches_apart(step, pattern):
                yield pattern.replace("\r", r"\r").replace("\n", r"\n")
            case {"type": "Digits"}:
                yield r"\p{N}" if step.get("individual_digits") else r"\p{N}+"
            case {"type": "Punctuation", "behavior": "Contiguous"}:
                yield _PUNCTUATION
            case _:
                raise unknown_to_llama_cpp(origin, f"has the step {json.dumps(step, ensure_ascii=False):.200}")


def _keeps_matches_apart(step: dict[str, Any], pattern: str) -> bool:
    """Dropping what does not match comes to the same, for the patterns that match all text."""
    matches_all = pattern.endswith(r"|\s+") and r"\p{N}|" in pattern.replace("{1,3}", "")
    return step.get("behavior") == "Isolated" or (
        matches_all and (step.get("behavior"), step.get("invert")) == ("Removed", True)
    )


def unknown_to_llama_cpp(origin: str, finding: str) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} {finding}, which llama.cpp has no name for: it would give other token ids. "
        "Export to hf or yalm, which store the tokenizer as it is."
    )

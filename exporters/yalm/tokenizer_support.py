"""What the C++ engine's tokenizer implements, so that an export can warn of the rest. A test keeps the two alike."""

from __future__ import annotations

import re

from ...canonical.tokenizer import Spec
from ...canonical.tokenizer.spec import steps

_STEPS = {
    "normalizer": ("NFC", "NFD", "Lowercase", "BertNormalizer", "Prepend", "Replace"),
    "pre_tokenizer": (
        "ByteLevel",
        "Metaspace",
        "Split",
        "Digits",
        "Punctuation",
        "WhitespaceSplit",
        "BertPreTokenizer",
    ),
}
_CATEGORY = "C[ncfo]?|L[ultmo]?|M[nce]?|N[dlo]?|P[cdseifo]?|S[mcko]?|Z[slp]?"
_ESCAPE = rf"\\(?:[sSdtnvfr]|[pP]\{{(?:{_CATEGORY})\}}|[ -/:-@\[-`{{-~])"
_BRACKETS = rf"\[(?!\^?\])(?:{_ESCAPE}|(?!&&)[^\\\[\]])+\]"
_REPEAT = r"(?:[?*+]|\{\d{1,3}(?:,\d{0,3})?\})?"
_PATTERN = re.compile(
    rf"(?:\||\((?:\?[:=!]|\?i:(?=[ -'|\w\[\]]*\)))?|(?:{_BRACKETS}|{_ESCAPE}|[^\\\[(|?*+{{^$.]){_REPEAT})*", re.ASCII
)


def unimplemented_steps(spec: Spec) -> list[str]:
    model = spec["model"]
    found = [key for key in ("dropout", "continuing_subword_prefix") if model.get(key)]
    if spec.get("version", "1.0") != "1.0":
        found.append(f"format version {spec['version']}")
    if model.get("type", "BPE") != "BPE":
        found.append(f"{model['type']} model")
    if any(token.get("single_word") for token in spec.get("added_tokens") or ()):
        found.append("single_word tokens")
    for stage, known in _STEPS.items():
        for step in steps(spec.get(stage)):
            pattern = step.get("pattern", {}).get("Regex", "")
            if step.get("type") not in known:
                found.append(f"{step.get('type')} {stage}")
            elif not _PATTERN.fullmatch(pattern):
                found.append(f"pattern {pattern!r}")
    return found

"""The tokenizer model, with the options that make onmt_translate use it. A checkpoint holds only the token list."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...canonical.tokenizer import Spelling, Tokenizer
from ...canonical.tokenizer.spec import steps
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from .sentencepiece import sentencepiece_model

_BPE_HEADER = "v3;false;false;false;Ġ;Ġ"
"""Says that merging adds no marks of its own to either end of a word."""
_EXACT_WAY = "For exact ids, give it tokens separated by spaces, with -model in place of -config."


@dataclass(frozen=True)
class Subwords:
    spelling: Spelling | None
    files: Mapping[str, bytes]
    options: Mapping[str, object]
    warnings: list[Coded]


def subwords(tokenizer: Tokenizer, stem: str) -> Subwords:
    try:
        if tokenizer.spelling == "byte-level":
            return _byte_level(tokenizer, f"{stem}.bpe.model")
        if tokenizer.spelling == "sentencepiece":
            return _sentencepiece(tokenizer, f"{stem}.sentencepiece.model")
    except UnsupportedError:
        pass
    warning = Coded(
        "opennmt-no-tokenizer",
        "OpenNMT-py cannot run this kind of tokenizer: prompts and completions are tokens separated by spaces.",
    )
    return Subwords(None, {}, {}, [warning])


def _byte_level(tokenizer: Tokenizer, name: str) -> Subwords:
    model = f"{_BPE_HEADER}\n{tokenizer.merge_lines()}".rstrip("\n").encode() + b"\n"
    options = _both_sides(subword_type="bpe", subword_model=f"./{name}", onmttok_kwargs="{'mode': 'none'}")
    warning = Coded(
        "opennmt-splitting",
        "OpenNMT-py cannot split text before merging, nor match added tokens, so it may tokenise indentation, digits "
        f"and chat markup otherwise than the model was trained on. {_EXACT_WAY}",
    )
    options = {"transforms": ["onmt_tokenize"], **options, "gpt2_pretok": True}
    return Subwords("byte-level", {name: model}, options, [warning])


def _sentencepiece(tokenizer: Tokenizer, name: str) -> Subwords:
    model, warnings = tokenizer.originals().get("tokenizer.model"), list[Coded]()
    if model is None:
        model, warnings = sentencepiece_model(tokenizer)
        if any(
            step["type"] != "Prepend" and step.get("pattern") != {"String": " "}
            for step in steps(tokenizer.pipeline.get("normalizer"))
        ):
            warnings.append(
                Coded(
                    "opennmt-normalising",
                    f"OpenNMT-py will not normalise text as {tokenizer.origin} does. {_EXACT_WAY}",
                )
            )
    options = {"transforms": ["sentencepiece"], **_both_sides(subword_model=f"./{name}")}
    return Subwords("sentencepiece", {name: model}, options, warnings)


def _both_sides(**options: str) -> dict[str, object]:
    return {f"{side}_{key}": value for key, value in options.items() for side in ("src", "tgt")}

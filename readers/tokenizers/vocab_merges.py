"""A vocabulary in JSON with a text file of merges: GPT-2's, OPT's, Qwen's and GPT-1's."""

from __future__ import annotations

import re
from dataclasses import replace

from ...canonical.tokenizer import Settings, Spec, Tokenizer, build
from ...canonical.tokenizer.spelling import WORD_END
from ...common.errors import InputError
from ...common.fields import boolean, text
from ...runtime_formats.text import read_as_utf8, read_fields, read_text
from ...storage.location import Location
from .ranks import LLAMA3_PATTERN
from .sidecars import Sidecars

PAIRS = (
    ("vocab.json", "merges.txt"),
    ("gpt2-vocab.json", "gpt2-merges.txt"),  # metaseq's OPT. Despite the name, the ids are not GPT-2's.
    ("encoder.json", "vocab.bpe"),
    ("encoder_bpe_40000.json", "vocab_40000.bpe"),
)
_QWEN_PATTERN = LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
_FAIRSEQ_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")


def read(vocab_file: Location, merges_file: Location, sidecars: Sidecars) -> Tokenizer:
    def settings() -> Settings:
        stated = sidecars.settings()
        if vocab_file.name != "gpt2-vocab.json":
            return stated
        # OPT was trained with </s> before each document.
        return replace(stated, roles={"bos": "</s>", **stated.roles}, adds_bos=stated.adds_bos is not False)

    def load() -> Spec:
        vocab, merges = read_fields(vocab_file).values, _merges(merges_file)
        if sum(token.endswith(WORD_END) for token in vocab) > len(vocab) // 20:
            return build.word_suffix(vocab, merges)
        named = ["<|endoftext|>", *settings().roles.values()]
        named += _FAIRSEQ_TOKENS if vocab.get("<s>") == 0 else ()
        special = [token for token in named if isinstance(token, str) and token in vocab]
        if _is_qwen(sidecars):
            spec = build.byte_level(build.bpe(vocab, merges), special, pattern=_QWEN_PATTERN)
            return spec | {"normalizer": {"type": "NFC"}}
        leading_space = sidecars.config.get("add_prefix_space", boolean, False)
        return build.byte_level(build.bpe(vocab, merges), special, leading_space=leading_space)

    def originals() -> dict[str, bytes]:
        return {"vocab.json": read_as_utf8(vocab_file), "merges.txt": read_as_utf8(merges_file), **sidecars.files()}

    return Tokenizer("vocabulary with merges", str(vocab_file), load, settings, originals)


def _is_qwen(sidecars: Sidecars) -> bool:
    """The two files do not say how text is split: transformers goes by the tokenizer's class, else by the model's."""
    named = sidecars.config.get("tokenizer_class", text, "") or sidecars.fields("config.json").get(
        "model_type", text, ""
    )
    return named.lower().startswith("qwen")


def _merges(file: Location) -> list[str]:
    """Only a first line can be a comment: real merges begin with # too."""
    lines = [line.strip(" \t") for line in re.split(r"[\r\n]+", read_text(file))]
    if not any(lines):
        raise InputError(f"{file} is empty. Download it again.")
    return list(filter(None, lines[lines[0].startswith("#version") :]))

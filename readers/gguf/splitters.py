"""What each value of tokenizer.ggml.pre stands for, as the steps of the tokenizers that it was named after."""

from __future__ import annotations

from typing import NamedTuple

from ...canonical.tokenizer import build, deepseek, kimi, scripts
from ...canonical.tokenizer.build import Step
from ..tokenizers.ranks import LLAMA3_PATTERN


class Splitter(NamedTuple):
    steps: tuple[Step, ...]
    whole_words: bool = False
    """tokenizer.json's ignore_merges."""
    adds_bos: bool = False
    """Unless the file says."""
    is_nfc: bool = False
    """Whether all of those tokenizers normalise to NFC, which older files cannot say."""


def _split(*patterns: str) -> tuple[Step, ...]:
    return (*map(build.isolate, patterns), build.to_bytes(False, split=False))


_AS_GPT2 = build.to_bytes(False, split=True)
_QWEN2 = LLAMA3_PATTERN.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)

_SEED = _QWEN2.replace(r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*", r"\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+")
_RUNS_OF_SPACES = "".join(rf"\s{{{length}}}(?!\S)|" for length in (512, 256, 128, 64, 32, 16, 8, 4, "1,2"))
_JAIS2 = LLAMA3_PATTERN.removesuffix(r"\s+(?!\S)|\s+") + _RUNS_OF_SPACES + r"\s{1}"
_EXAONE_MOE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
)

_BY_NAMES = {
    "gpt-2 phi-2 jais trillion granite-docling gigachat mellum exaone4 a.x-4.0": Splitter((_AS_GPT2,)),
    "mpt olmo": Splitter((_AS_GPT2,), is_nfc=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitter(
        ({"type": "Digits", "individual_digits": True}, _AS_GPT2)
    ),
    "falcon": Splitter(({"type": "Punctuation", "behavior": "Contiguous"}, _AS_GPT2, build.isolate("[0-9][0-9][0-9]"))),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": Splitter(
        _split(LLAMA3_PATTERN), True, True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitter(_split(LLAMA3_PATTERN)),
    "glm4 glm5": Splitter(_split(LLAMA3_PATTERN), whole_words=True),
    "qwen2 deepseek-r1-qwen": Splitter(_split(_QWEN2), is_nfc=True),
    "stablelm2 hunyuan megrez grok-2 kormo f2llmv2 domyn-edge solar-open": Splitter(_split(_QWEN2)),
    "qwen35": Splitter(_split(_QWEN35), is_nfc=True),
    "tekken pixtral": Splitter(_split(_TEKKEN), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitter(_split(_O200K)),
    "seed-coder": Splitter(_split(_SEED)),
    "jais-2": Splitter(_split(_JAIS2)),
    "exaone-moe": Splitter(_split(_EXAONE_MOE)),
    "tiny_aya cohere2moe": Splitter(_split(r"\d{1,3}(?=(?:\d{3})*\b)", _O200K)),
    "youtu": Splitter(_split(scripts.OF_YOUTU, _O200K.replace("{1,3}", "")), whole_words=True),
    "afmoe": Splitter(_split(*scripts.THOUSANDS, scripts.OF_AFMOE, _DEEPSEEK_V3[-1])),
    "kimi-k2": Splitter(_split(kimi.PATTERN), whole_words=True),
    "inkling2": Splitter(_split(_O200K), whole_words=True),
    "bloom poro-chat gpt3-finnish": Splitter(_split(r" ?[^(\s|[.,!?…。，、।۔،])]+")),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Splitter(_split(*_DEEPSEEK_V3)),
    "deepseek-llm": Splitter(_split(*deepseek.LLM_PATTERNS, r"\p{N}+")),
    "deepseek-coder": Splitter(_split(*deepseek.CODER_PATTERNS, r"\p{N}")),
}
SPLITTERS = {name: splitter for names, splitter in _BY_NAMES.items() for name in names.split()}

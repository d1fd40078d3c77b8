"""tokenizer_config.json across releases of transformers: the spellings that all load, and where they part ways."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...common.coded import Coded
from .settings import Settings
from .spec import Spec, steps

FAST_CLASS = "PreTrainedTokenizerFast"


def for_transformers_4_and_5(config: Mapping[str, Any]) -> dict[str, Any]:
    """Release 5 saves a class name and a list that release 4 fails on. It reads the older spellings too."""
    config = dict(config)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = FAST_CLASS
    if isinstance(config.get("extra_special_tokens"), list):
        listed, others = config.pop("extra_special_tokens"), config.get("additional_special_tokens") or []
        config["additional_special_tokens"] = [*others, *(token for token in listed if token not in others)]
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = {**named, **(config.get("extra_special_tokens") or {})}
    return config


def self_contained(template: str, tokens: Mapping[str, Any]) -> str:
    """transformers hands a template every special token, and other renderers only BOS and EOS. So set the rest."""
    used = [name for name in tokens if name not in ("bos_token", "eos_token") and re.search(rf"\b{name}\b", template)]
    opening = "".join(f"{{% set {name} = {json.dumps(tokens[name], ensure_ascii=False)} %}}" for name in used)
    if template.startswith(opening):
        return template
    return opening + ("{{ '' }}" if template[0].isspace() else "") + template  # A block eats the line end after it.


def disagreements(settings: Settings, pipeline: Spec, adds_a_token: bool, origin: str) -> Iterator[str]:
    """For a tokenizer.json: each setting beside it that says otherwise, and that only some releases obey."""
    if settings.adds_bos is not None and settings.adds_bos != adds_a_token:
        yield Coded(
            "tokenizer-bos-ambiguous",
            f"add_bos_token is {str(settings.adds_bos).lower()}, but {origin} puts {'a' if adds_a_token else 'no'} "
            "start token before a text. transformers 4 may follow the first, as weightcast does, and transformers 5 "
            "follows the second. Make the two agree.",
        )
    stages = [*steps(pipeline.get("normalizer")), *steps(pipeline.get("pre_tokenizer"))]
    every_part = any(step.get("type") == "Prepend" or step.get("prepend_scheme") == "always" for step in stages)
    leading_space = every_part or any(s.get("add_prefix_space") or s.get("prepend_scheme") == "first" for s in stages)
    conflicts = {
        "add_prefix_space": settings.leading_space not in (None, leading_space),
        "legacy": settings.legacy is False and every_part,
    }
    for key in (key for key, conflicting in conflicts.items() if conflicting):
        yield Coded(
            "tokenizer-spaces-ambiguous",
            f"{key} in tokenizer_config.json contradicts where {origin} puts a space before text. weightcast follows "
            "the latter, and some releases of transformers the former. Make the two agree.",
        )

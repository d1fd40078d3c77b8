"""Models that share a language model's layers, but do not generate text."""

from __future__ import annotations

import re

from ...common.errors import UnsupportedError
from ...common.fields import Fields, list_of, text
from ...storage.location import Location

_BIDIRECTIONAL = r"Bidirectional|BiModel|ForMaskedLM"
_BY_CLASS = {
    r"For(Sequence|Token)Classification|Reward|ForScore": "a reward model or a classifier",
    r"ForQuestionAnswering|ForMultipleChoice": "a question-answering model",
    _BIDIRECTIONAL: "a bidirectional embedding model",
    r"Embedding": "an embedding model",
}
_OF_SENTENCE_TRANSFORMERS = ("modules.json", "1_Pooling", "config_sentence_transformers.json")


def refuse_other_tasks(config: Fields, folder: Location | None) -> None:
    if task := _stated_task(config, folder):
        raise UnsupportedError(f"{config.origin} describes {task}, not a text generator.")


def is_bare(config: Fields) -> bool:
    """Whether the config names a class that has no head, such as LlamaModel."""
    return any(re.search(r"(?<!Head)Model$", name) for name in config.get("architectures", list_of(text), ()))


def is_bidirectional(config: Fields) -> bool:
    return _states_bidirectional(config) or bool(re.search(_BIDIRECTIONAL, str(config.raw("architectures"))))


def _states_bidirectional(config: Fields) -> bool:
    return config.values.get("use_bidirectional_attention") is True or config.values.get("is_causal") is False


def _stated_task(config: Fields, folder: Location | None) -> str | None:
    for name in config.get("architectures", list_of(text), ()):
        if task := next((task for pattern, task in _BY_CLASS.items() if re.search(pattern, name)), None):
            return f"{task} ({name})"
    if _states_bidirectional(config):
        return "a bidirectional embedding model (use_bidirectional_attention or is_causal)"
    names = folder.names() if folder else ()
    if found := next((name for name in _OF_SENTENCE_TRANSFORMERS if name in names), None):
        return f"an embedding model (its folder has sentence-transformers' {found})"
    return None

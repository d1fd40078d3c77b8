"""The class of a run's model. Its tensors show a head that a config from the base knows nothing of."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from ...common.errors import InputError
from ...common.fields import Fields, list_of, text
from ...tensors.tensor import Tensor
from .config import with_values

_GENERATOR = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")
_OTHER_HEAD = re.compile(r"(score|classifier|qa_outputs|(v|value|reward|regression)_head)\.(?!summary\.)")
"""TRL's `v_head.summary` stands beside a language-model head, and not in its place."""
_SHARDED_CLASS = re.compile(r"^FSDP(?=[A-Z])")
"""FSDP2 makes a subclass of what it shards, and transformers saves that one's name."""


def is_generator(fields: Fields) -> bool:
    classes = fields.get("architectures", list_of(text), ())
    return not classes or any(map(_GENERATOR.search, classes))


def is_lm_head(name: str) -> bool:
    return re.search(r"(^|\.)(lm_head|embed_out)\.", name) is not None


def with_the_runs_class(
    fields: Fields, tensors: Mapping[str, Tensor], overrides: Collection[str], where: str
) -> Fields:
    classes = [_SHARDED_CLASS.sub("", name) for name in fields.get("architectures", list_of(text), ())]
    fields = with_values(fields, {"architectures": classes}) if classes else fields
    if "architectures" in overrides or not is_generator(fields) or any(map(is_lm_head, tensors)):
        return fields
    stem = _GENERATOR.sub("", classes[0]) if classes and "auto_map" not in fields.values else None
    head = {name: tensor for name, tensor in tensors.items() if _OTHER_HEAD.match(name)}
    if not head:
        is_bare = "embed_tokens.weight" in tensors and fields.values.get("tie_word_embeddings") is False
        return with_values(fields, {"architectures": [f"{stem}Model"]}) if stem and is_bare else fields
    if stem and (keys := _task_keys(stem, head, fields)):
        return with_values(fields, keys)
    raise InputError(
        f"{where} has {next(iter(head))} in place of a language-model head, so it is no text generator as its config "
        "says. Name the class that it was trained as, with for example --set 'architectures=[\"MyRewardModel\"]'."
    )


def _task_keys(stem: str, head: Mapping[str, Tensor], fields: Fields) -> dict[str, Any] | None:
    """For transformers' own classes. That for tokens has a bias, and that for sequences has none."""
    tasks = {
        ("score.weight",): "ForSequenceClassification",
        ("score.bias", "score.weight"): "ForTokenClassification",
        ("qa_outputs.bias", "qa_outputs.weight"): "ForQuestionAnswering",
    }
    names = tuple(sorted(head))
    if names not in tasks or len(head[names[-1]].shape) != 2:
        return None
    keys: dict[str, Any] = {"architectures": [stem + tasks[names]]}
    if len(fields.section("id2label").values) != (count := head[names[-1]].rows):
        labels = {f"LABEL_{index}": index for index in range(count)}
        keys |= {"id2label": {str(index): label for label, index in labels.items()}, "label2id": labels}
    return keys

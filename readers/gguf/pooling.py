"""What a file says of an embedding model or a reranker, which may have exactly a generator's tensors."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from ...canonical.model import Check, DecoderModel
from ...canonical.pooling import Pooling
from ...common.errors import UnsupportedError, damaged
from ...common.fields import boolean, integer, text
from ...runtime_formats.checks import Zero
from ...runtime_formats.gguf.header import Strings
from .file import ModelFile

_TOKENS = {1: "mean", 2: "first", 3: "last"}
_RANK = 4
_CLASSIFIER = "cls.output.weight"
_SCORES_THE_LAST_TOKEN = ("qwen3", "qwen3vl")


def take_pooling(file: ModelFile) -> tuple[Pooling | None, tuple[Check, ...]]:
    """It removes the classifier from the file's tensors."""
    kind, classifier = file.keys.get("pooling_type", integer, 0), file.tensors.pop(_CLASSIFIER, None)
    if classifier is None and kind != _RANK:
        is_normalised = file.all_keys.get("weightcast.embedding.normalize", boolean, True)
        return (Pooling(_TOKENS[kind], is_normalised) if kind in _TOKENS else None), ()
    if classifier is None or kind != _RANK or file.architecture not in _SCORES_THE_LAST_TOKEN:
        raise UnsupportedError(
            f"{file.origin} is a reranker or a classifier, of which weightcast reads only Qwen 3's. "
            "Use the checkpoint that it was made from."
        )
    stated = file.keys.raw("classifier.output_labels")
    labels = tuple(stated) if isinstance(stated, Strings) else ()
    if classifier.shape != (len(labels), file.keys.get("embedding_length", integer)):
        raise damaged(file.origin, f"{_CLASSIFIER} does not have a row for each of its {len(labels)} labels")
    checks: tuple[Check, ...] = ()
    if labels[1:] == (f"not {labels[0]}",):  # One score, beside a row of zeros for llama.cpp's softmax.
        classifier, labels, checks = classifier[:1], labels[:1], (Zero(classifier[1:]),)
    template = file.all_keys.get("tokenizer.chat_template.rerank", text, None)
    return Pooling("last", classifier=classifier, labels=labels, pair_template=template), checks


def with_pair_template(model: DecoderModel) -> DecoderModel:
    """sentence-transformers gives a pair to the chat template, as two messages. So a reranker's prompt becomes that."""
    prompt = model.pooling.pair_template if model.pooling else None
    if prompt is None or model.tokenizer is None:
        return model
    template = "".join(map(_expression, re.split(r"(\{query\}|\{document\})", prompt)))
    return replace(model, tokenizer=model.tokenizer.with_settings(chat_template=template, named_templates={}))


def _expression(part: str) -> str:
    """The prompt's own text is quoted, so that it stays text."""
    if part in ("{query}", "{document}"):
        return f'{{{{ messages | selectattr("role", "eq", "{part[1:-1]}") | map(attribute="content") | first }}}}'
    return f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}"

"""The keys and the tensor that make a file an embedding model or a reranker."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.model import DecoderModel
from ...canonical.pooling import Pooling
from ...common.errors import InputError, UnsupportedError
from ...runtime_formats.gguf.writer import Value
from ...tensors.compose import pad
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor

POOLING_TYPES = {"mean": 1, "first": 2, "last": 3, "rank": 4}
_WITH_A_CLASSIFIER = ("qwen3", "qwen3vl")
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
"""The prompt that Qwen 3 Reranker was trained with."""


def with_asked_pooling(model: DecoderModel, asked: str | None) -> DecoderModel:
    """`--pooling`, for a folder that describes a generator. `rank` scores by the logits of "yes" and "no"."""
    if asked is None:
        return model
    if model.pooling:
        raise InputError(f"The source is {model.pooling.task}, and states its own pooling. Leave out --pooling.")
    if asked != "rank":
        return replace(model, pooling=Pooling(asked))
    spellings, labels = list(model.require_tokenizer("gguf").spellings[: model.head.rows]), ("yes", "no")
    if not set(labels) <= set(spellings):
        raise InputError('--pooling rank needs the tokens "yes" and "no", and this vocabulary lacks one.')
    rows = model.head.take([spellings.index(label) for label in labels])
    return replace(model, pooling=Pooling("last", classifier=rows, labels=labels, pair_template=_QWEN_PROMPT))


def refuse_unscored(pooling: Pooling, architecture: str, engine: str | None) -> None:
    if pooling.classifier is None:
        return
    if architecture not in _WITH_A_CLASSIFIER:
        raise UnsupportedError(
            f"Of the decoders, llama.cpp takes a classifier only on Qwen 3, and this is {architecture}. "
            "`weightcast export hf` takes it as it is."
        )
    if engine == "ollama":
        raise UnsupportedError("Ollama does not rerank. Use --for llama.cpp.")


def pooling_entries(pooling: Pooling, architecture: str) -> tuple[dict[str, Value], dict[str, Tensor]]:
    """The keys, by their whole names, and the tensors."""
    if pooling.classifier is None:
        own: dict[str, Value] = {} if pooling.is_normalised else {"weightcast.embedding.normalize": False}
        return {f"{architecture}.pooling_type": POOLING_TYPES[pooling.tokens], **own}, {}
    classifier, labels = pooling.classifier.astype(F32), list(pooling.labels)
    if len(labels) == 1:  # llama.cpp's softmax would always give 1. Against a score of 0, it gives the sigmoid.
        classifier, labels = pad(classifier, 2), [labels[0], f"not {labels[0]}"]
    keys: dict[str, Value] = {
        f"{architecture}.pooling_type": POOLING_TYPES["rank"],
        f"{architecture}.classifier.output_labels": labels,
    }
    if pooling.pair_template:
        keys["tokenizer.chat_template.rerank"] = pooling.pair_template
    return keys, {"cls.output.weight": classifier}


def pooling_note(pooling: Pooling) -> str:
    if pooling.classifier is not None:
        return f"llama.cpp ranks by the probability of the first label, {pooling.labels[0]!r:.60}."
    note = "The file holds no prompts, so start each query with the model's own, if it has one."
    return note if pooling.is_normalised else f"{note} For the model's unnormalised vectors, set embd_normalize to -1."

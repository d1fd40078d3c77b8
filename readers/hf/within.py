"""The decoder within a model that is known by name as a whole: an embedding model, a reranker, or one with vision."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...canonical.model import ByNameModel, DecoderModel
from ...canonical.pooling import Pooling
from ...canonical.tokenizer.chat import try_chats
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields, boolean, integer, list_of, text
from ...families import family_named
from ...runtime_formats.text import read_fields, read_json
from ...storage.location import Location
from ...tensors.compose import concat, zeros
from .model import read_again
from .tasks import is_bidirectional
from .text_model import text_model_of
from .wrappers import wrapped_family

_SCORES = "score.weight"
_MODES = {"mean": "mean", "cls": "first", "lasttoken": "last"}
_OLD_MODES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_ENCODER = re.compile(r"bert|mpnet|electra|^new$", re.IGNORECASE)
_AS_IT_IS = "`weightcast export hf` takes it as it is."


def decoder_within(model: ByNameModel) -> DecoderModel:
    """With `wrapper` or `pooling` set. Raises UnsupportedError if there is none."""
    fields = model.checkpoint.fields
    if wrapped_family(fields):
        return replace(text_model_of(model).as_decoder(), wrapper=model.checkpoint)
    if is_bidirectional(fields) or _ENCODER.search(model.family or ""):
        raise UnsupportedError(
            f"This {model.family} model attends in both directions, so it is an encoder. llama.cpp's "
            f"convert_hf_to_gguf.py makes a GGUF of such a model. {_AS_IT_IS}"
        )
    stages = _stages(model.folder)
    is_classifier = _SCORES in model.tensors and "SequenceClassification" in str(fields.raw("architectures"))
    if not (is_classifier or stages) or not family_named(model.family) or model.checkpoint.is_wrapper:
        raise model.refusal()
    if unknown := stages.keys() - {"Transformer", "Pooling", "Normalize", "LogitScore"}:
        raise UnsupportedError(f"GGUF has no place for sentence-transformers' {listing(sorted(unknown))}. {_AS_IT_IS}")
    decoder = _as_generator(model)
    if is_classifier:
        pooling = _classifier(model, fields, decoder)
    elif "LogitScore" in stages:
        pooling = _token_scores(read_fields(stages["LogitScore"] / "config.json"), decoder)
    elif "Pooling" in stages:
        pooling = Pooling(_pooled_tokens(read_fields(stages["Pooling"] / "config.json")), "Normalize" in stages)
    else:
        raise model.refusal()
    if pooling.classifier is not None:
        pooling = replace(pooling, pair_template=_pair_template(decoder))
    return replace(decoder, pooling=pooling)


def _stages(folder: Location | None) -> dict[str, Location]:
    """The folder of each of sentence-transformers' modules, by its class."""
    if folder is None or "modules.json" not in folder.names():
        return {}
    modules = read_json(folder / "modules.json")
    if not isinstance(modules, list):
        raise InputError(f"{folder / 'modules.json'} is no list of modules. Save the model again.")
    stages = {}
    for module in (Fields(each, str(folder / "modules.json")) for each in modules):
        path = module.get("path", text, "")
        stages[module.get("type", text).rpartition(".")[2]] = folder / path if path else folder
    return stages


def _as_generator(model: ByNameModel) -> DecoderModel:
    """Where no lm_head is stored the embedding stands for it. A token that ends each text is also one to stop at."""
    tensors = {name: tensor for name, tensor in model.tensors.items() if name != _SCORES}
    config: dict[str, Any] = {**model.checkpoint.config, "architectures": None}
    if "lm_head.weight" not in tensors:
        config["tie_word_embeddings"] = True
    decoder = read_again(replace(model, folder=None), replace(model.checkpoint, config=config, tensors=tensors))
    appended = model.tokenizer.appended_ids if model.tokenizer else ()
    generation = replace(model.generation, stop_ids=tuple(dict.fromkeys((*model.generation.stop_ids, *appended))))
    return replace(decoder.as_decoder(), folder=model.folder, generation=generation, card=model.card)


def _pooled_tokens(settings: Fields) -> str:
    """Early releases have a switch for each mode."""
    prefix = "pooling_mode_"
    switches = [key for key in settings.values if key.startswith(prefix) and settings.get(key, boolean, False)]
    old = [_OLD_MODES.get(mode, mode) for mode in (key.removeprefix(prefix) for key in switches)]
    modes = settings.get("pooling_mode", list_of(text), old or ["mean"])
    if len(modes) != 1 or modes[0] not in _MODES:
        raise UnsupportedError(
            f"llama.cpp pools by the mean, the first token or the last, and not by {listing(modes)}. {_AS_IT_IS}"
        )
    if modes[0] != "lasttoken" and not settings.get("include_prompt", boolean, True):
        raise UnsupportedError(f"llama.cpp cannot leave the prompt out of its pooling (include_prompt). {_AS_IT_IS}")
    return _MODES[modes[0]]


def _classifier(model: ByNameModel, fields: Fields, decoder: DecoderModel) -> Pooling:
    matrix = model[_SCORES]
    if matrix.shape[1:] != (decoder.config.hidden_size,):
        raise InputError(f"{matrix.label} has shape {list(matrix.shape)}, which does not fit the hidden size.")
    stated: Mapping[Any, Any] = fields.section("id2label").values
    labels = tuple(str(stated.get(str(row), stated.get(row, f"LABEL_{row}"))) for row in range(matrix.rows))
    return Pooling("last", classifier=matrix, labels=labels)


def _token_scores(settings: Fields, decoder: DecoderModel) -> Pooling:
    """A generator whose score is the log-odds of one answer against another, or the logit of one."""
    head, ids = decoder.head, [settings.get("true_token_id", integer), settings.get("false_token_id", integer, None)]
    if any(id is not None and not 0 <= id < head.rows for id in ids):
        raise InputError(f"{settings.origin} names a token that the model does not have. Save the model again.")
    rows = [zeros((1, head.columns), head.dtype) if id is None else head[id : id + 1] for id in ids]
    return Pooling("last", classifier=concat(rows), labels=("yes", "no"))


def _pair_template(decoder: DecoderModel) -> str | None:
    """sentence-transformers gives a pair to the chat template, if that has these two roles."""
    tokenizer, roles = decoder.tokenizer, ("query", "document")
    template = tokenizer.chat_template if tokenizer else None
    if not (tokenizer and template and all(role in template for role in roles)):
        return None
    folder, stated = decoder.folder, Fields({}, "")
    if folder and "sentence_bert_config.json" in folder.names():
        stated = read_fields(folder / "sentence_bert_config.json").section("processing_kwargs").section("chat_template")
    chat = {**stated.values, "messages": [{"role": role, "content": f"{{{role}}}"} for role in roles]}
    (prompt,) = try_chats(tokenizer, template, [chat])
    if not (prompt and all(f"{{{role}}}" in prompt for role in roles)):
        raise UnsupportedError(f"The model's chat template gives no prompt for a query and a document. {_AS_IT_IS}")
    return prompt

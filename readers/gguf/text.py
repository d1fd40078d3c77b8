"""What a file says about its text: the tokenizer, the tokens that start and stop it, and sampling defaults."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ...canonical.generation import Generation
from ...canonical.model import DecoderModel
from ...canonical.tokenizer import Settings, Spec, Tokenizer, build
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields, boolean, integer, number, text
from .file import ModelFile
from .splitters import SPLITTERS
from .tokenizer import PREFIX, Vocabulary

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|call|>", "<|return|>")
_MOST_LISTED_IDS = 4096


def with_text(model: DecoderModel, file: ModelFile) -> DecoderModel:
    keys, rows = file.all_keys, model.config.vocab_size
    kind, splitting = keys.get(PREFIX + "model", text, "none"), keys.get(PREFIX + "pre", text, "default")
    ids = {role: _token_id(keys, name, rows) for role, name in _ROLES.items()}
    vocabulary, tokenizer = Vocabulary(keys), None
    template = keys.get("tokenizer.chat_template", text, None)

    def enclosed(spec: Spec, adds_bos: bool) -> Spec:
        if not keys.get(PREFIX + "add_eos_token", boolean, False):
            return spec
        tokens = list(vocabulary.strings("tokens"))
        ends = (ids["bos"] if adds_bos else None, ids["eos"])
        before, after = ({} if id is None else {tokens[id]: id} for id in ends)
        return spec | {"post_processor": build.enclosing(before, after)}

    def lazy(load: Callable[[], Spec], adds_bos: bool) -> Tokenizer:
        if (size := len(vocabulary.strings("tokens"))) != rows:
            raise InputError(
                f"{file.origin} has {size:,} tokens, but {rows:,} embedding rows. Convert the model again."
            )
        adds_bos = keys.get(PREFIX + "add_bos_token", boolean, adds_bos)
        settings = Settings(ids | _end_role(keys, rows), adds_bos, template, named_templates=_named_templates(keys))
        return Tokenizer(
            "gguf", f"The tokenizer in {file.origin}", lambda: enclosed(load(), adds_bos), lambda: settings
        )

    if kind in ("llama", "gemma4"):
        ids = {role: {"unk": 0, "bos": 1, "eos": 2}.get(role) if id is None else id for role, id in ids.items()}
        tokenizer = lazy(vocabulary.sentencepiece, adds_bos=True)
    elif kind == "gpt2" and (splitter := SPLITTERS.get(splitting)):
        tokenizer = lazy(functools.partial(vocabulary.byte_level, splitter), splitter.adds_bos)
    elif kind not in ("none", "no_vocab"):
        what = f"splits text as {splitting!r:.40}" if kind == "gpt2" else f"is of the kind {kind!r:.40}"
        tokenizer = _unknown_tokenizer(file, what)
    stop_ids = [ids["eos"], *_further_stop_ids(vocabulary, rows, template if tokenizer else None)]
    stop = tuple(dict.fromkeys(id for id in stop_ids if id is not None))
    defaults: dict[str, object] = {**_sampling(keys)}
    if suppressed := _listed_ids(keys, "suppress_tokens", rows):
        defaults["suppress_tokens"] = suppressed
    generation = Generation(ids["bos"], stop, ids["pad"], defaults)
    return replace(model, tokenizer=tokenizer, generation=generation)


def _unknown_tokenizer(file: ModelFile, finding: str) -> Tokenizer:
    """One that refuses every use, so that no export goes without it unless another takes its place."""

    def refuse() -> Spec:
        raise UnsupportedError(
            f"The tokenizer in {file.origin} {finding}, which weightcast does not know. "
            "Give the model's own with --tokenizer PATH."
        )

    return Tokenizer("gguf", f"The tokenizer in {file.origin}", refuse)


def _named_templates(keys: Fields) -> dict[str, str]:
    prefix = "tokenizer.chat_template."
    return {key.removeprefix(prefix): keys.get(key, text) for key in keys.values if key.startswith(prefix)}


def _end_role(keys: Fields, rows: int) -> dict[str, int]:
    """Where the end token's key names the token to append, the tokenizer's own is the first of the stop ids."""
    listed = _listed_ids(keys, "eos_token_ids", rows)
    appends = keys.get(PREFIX + "add_eos_token", boolean, False)
    return {"eos": listed[0]} if listed and appends else {}


def _listed_ids(keys: Fields, name: str, rows: int) -> list[int]:
    listed = keys.raw(PREFIX + name)
    return [int(id) for id in listed[:_MOST_LISTED_IDS] if 0 <= id < rows] if isinstance(listed, np.ndarray) else []


def _token_id(keys: Fields, name: str, rows: int) -> int | None:
    id = keys.get(f"{PREFIX}{name}_token_id", integer, -1)
    return id if 0 <= id < rows else None


def _further_stop_ids(vocabulary: Vocabulary, rows: int, template: str | None) -> Iterator[int | None]:
    """A file that lists no stop ids leaves llama.cpp to know the end of a turn by its spelling."""
    keys = vocabulary.keys
    yield from (_token_id(keys, name, rows) for name in ("eot", "eom"))
    if listed := _listed_ids(keys, "eos_token_ids", rows):
        yield from listed
    elif template:
        ends = [end for end in _TURN_ENDS if end in template and (end != "<|end|>" or "<|return|>" not in template)]
        yield from vocabulary.strings("tokens").places_of(ends)


def _sampling(keys: Fields) -> dict[str, float]:
    found: dict[str, float | None] = {
        setting: keys.get(f"general.sampling.{name}", number, None) for name, setting in _SAMPLING.items()
    }
    found["top_k"] = keys.get("general.sampling.top_k", integer, None)
    settings = {setting: value for setting, value in found.items() if value is not None}
    return {"do_sample": True, **settings} if settings.keys() - {"repetition_penalty"} else settings

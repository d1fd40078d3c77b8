"""tokenizer.json. What tokenizers 1.0 saves is turned into the older format, since transformers reads only that."""

from __future__ import annotations

from typing import Any

from ...canonical.tokenizer import Spec, build
from ...canonical.tokenizer.spec import steps
from ...common.errors import UnsupportedError
from ...runtime_formats.text import read_as_utf8
from ...runtime_formats.tokenizer_json import parse_tokenizer
from ...storage.location import Location

_NEW_FORMAT = "2.0"
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def load(file: Location) -> Spec:
    spec = parse_tokenizer(read_as_utf8(file), str(file))
    return _downgraded(spec, str(file)) if spec.get("version") == _NEW_FORMAT else spec


def original(file: Location) -> dict[str, bytes]:
    """The file as it is, unless it has the key that marks the new format."""
    data = read_as_utf8(file)
    return {} if b'"piece_normalizer":' in data else {"tokenizer.json": data}


def _downgraded(spec: Spec, origin: str) -> Spec:
    model = dict(spec["model"])
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{k: v for k, v in token.items() if k != "control"} for token in spec["added_tokens"]],
        "normalizer": _plain_patterns(spec.get("normalizer")),
        "pre_tokenizer": _pre_tokenizer(spec, model.pop("byte_level", False), origin),
        "post_processor": _post_processor(spec, origin),
        "decoder": _plain_patterns(spec.get("decoder")),
        "model": model,
    }


def _pre_tokenizer(spec: Spec, byte_level: bool, origin: str) -> build.Step | None:
    """The new format has taken the marking of spaces and the byte alphabet out of this stage."""
    splits = [
        {"behavior": "Isolated", "invert": False} | step if step["type"] == "Split" else step
        for step in steps(_plain_patterns(spec.get("pre_tokenizer")))
    ]
    marks = spec.get("piece_normalizer") or {}
    leading_space = marks.get("type") == "PrefixSpace"
    if marks.get("type") == "Metaspace" and marks["whitespace_match"] == "only_space":
        metaspace = {"type": "Metaspace", "replacement": marks["replacement"], "prepend_scheme": marks["prepend"]}
        splits.insert(0, metaspace | {"split": False})
    elif marks and not (leading_space and byte_level and splits in ([], [build.isolate(_GPT2_PATTERN)])):
        raise _too_new(origin, "piece_normalizer")
    if byte_level:
        as_gpt2 = splits[-1:] == [build.isolate(_GPT2_PATTERN)]
        splits[len(splits) - as_gpt2 :] = [build.to_bytes(leading_space, split=as_gpt2)]
    return {"type": "Sequence", "pretokenizers": splits} if splits else None


def _post_processor(spec: Spec, origin: str) -> build.Step | None:
    parts = (spec.get("post_processor") or {"single": [{"seq": "A"}]})["single"]
    if [part.get("seq") for part in parts if "ids" not in part] != ["A"]:
        raise _too_new(origin, "post_processor")
    spellings = {token["id"]: token["content"] for token in spec["added_tokens"]}
    text = [part.get("seq") for part in parts].index("A")
    before, after = (
        {spellings[id]: id for part in side for id in part["ids"]} for side in (parts[:text], parts[text + 1 :])
    )
    return build.enclosing(before, after) if before or after else None


def _plain_patterns(value: Any) -> Any:
    """A regular expression has become an object that also names its dialect."""
    if isinstance(value, list):
        return [_plain_patterns(item) for item in value]
    if not isinstance(value, dict):
        return value
    return value["pattern"] if "syntax" in value else {key: _plain_patterns(item) for key, item in value.items()}


def _too_new(origin: str, stage: str) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} has a {stage} of tokenizers 1.0 that weightcast cannot put into the format that transformers "
        "reads. Give a tokenizer.json saved by transformers with --tokenizer PATH."
    )

"""Laying the added tokens of tokenizer_config.json over a tokenizer that was converted from another kind of file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from . import build
from .spec import Spec


def with_stated_tokens(spec: Spec, stated: Sequence[Mapping[str, Any]]) -> Spec:
    """Where an id has a token already, the stated spelling and flags replace it, as in transformers."""
    model, by_id = spec["model"], {token["id"]: token for token in stated}
    if not by_id:
        return spec
    vocab = model["vocab"]
    ids = vocab if isinstance(vocab, Mapping) else {piece: id for id, (piece, _) in enumerate(vocab)}
    renamed = {old: by_id[id]["content"] for old, id in ids.items() if id in by_id and by_id[id]["content"] != old}
    spec["added_tokens"] = [dict(by_id.get(token["id"], token)) for token in spec["added_tokens"]]
    if renamed:
        _rename(spec, renamed)
    return spec


def _rename(spec: Spec, renamed: Mapping[str, str]) -> None:
    model = spec["model"]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if renamed.keys().isdisjoint([*pair, "".join(pair)])]
        model["vocab"] = {renamed.get(piece, piece): id for piece, id in model["vocab"].items()}
        model["unk_token"] = renamed.get(model.get("unk_token"), model.get("unk_token"))
    else:
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    for first, token in (spec.get("post_processor") or {}).get("special_tokens", {}).items():
        spec["post_processor"] = build.prepending(renamed.get(first, first), token["ids"][0])

"""A file's vocabulary as a tokenizer.json."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...canonical.tokenizer import Spec, build
from ...canonical.tokenizer.spelling import SPACE
from ...common.errors import damaged
from ...common.fields import Fields, boolean, text
from ...runtime_formats.gguf.header import Strings
from ...runtime_formats.sentencepiece import Kind
from ...tensors.dtypes import Array
from .splitters import Splitter

PREFIX = "tokenizer.ggml."


@dataclass(frozen=True)
class Vocabulary:
    """A token's type is one of sentencepiece's, whatever the tokenizer."""

    keys: Fields

    def strings(self, name: str) -> Strings:
        if not isinstance(found := self.keys.raw(PREFIX + name), Strings):
            raise damaged(self.keys.origin, f"its {PREFIX}{name} is not a list of strings")
        return found

    def for_each_token(self, name: str, default: float) -> Array:
        size, found = len(self.strings("tokens")), self.keys.raw(PREFIX + name)
        if found is None:
            return np.full(size, default)
        if not isinstance(found, np.ndarray) or len(found) < size:
            raise damaged(self.keys.origin, f"its {PREFIX}{name} does not have a number for each token")
        return found[:size]

    def entries(self) -> list[tuple[int, str, int]]:
        """The id, text and type of each token, without those that only fill up the embedding's rows."""
        listed = zip(self.strings("tokens"), self.for_each_token("token_type", Kind.NORMAL).tolist(), strict=True)
        return [
            (id, token, kind) for id, (token, kind) in enumerate(listed) if (token, kind) != (f"[PAD{id}]", Kind.UNUSED)
        ]

    def byte_level(self, splitter: Splitter) -> Spec:
        entries = self.entries()
        model = build.bpe(
            {token: id for id, token, _ in entries}, list(self.strings("merges")), ignore_merges=splitter.whole_words
        )
        spec = build.byte_level(model)
        steps = list(splitter.steps)
        spec["pre_tokenizer"] = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
        if self.keys.get(PREFIX + "normalizer.nfc", boolean, splitter.is_nfc):
            spec["normalizer"] = {"type": "NFC"}
        return spec | {"added_tokens": self._added(entries)}

    def sentencepiece(self) -> Spec:
        """llama.cpp's converter spells Gemma's runs of spaces as plain text, but they come about by merging."""
        entries = [
            (id, SPACE * len(token), Kind.NORMAL) if token and not token.strip(" ") else (id, token, kind)
            for id, token, kind in self.entries()
        ]
        model = build.bpe(
            {token: id for id, token, _ in entries},
            self._merges(entries),
            unk_token=next((token for _, token, kind in entries if kind == Kind.UNKNOWN), None),
            fuse_unk=True,
            byte_fallback=True,
        )
        spec = build.sentencepiece(model, leading_space=self.keys.get(PREFIX + "add_space_prefix", boolean, True))
        if scheme := self.keys.get(PREFIX + "metaspace.prepend_scheme", text, None):
            marking = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
            spec |= {"normalizer": None, "pre_tokenizer": marking}
        return spec | {"added_tokens": self._added(entries)}

    def _merges(self, entries: list[tuple[int, str, int]]) -> build.Merges:
        """Only Gemma 4's files list them."""
        if self.keys.raw(PREFIX + "model") == "gemma4":
            return list(self.strings("merges"))
        scores = self.for_each_token("scores", 0).tolist()
        return build.merges_by_priority({token: -scores[id] for id, token, kind in entries if kind == Kind.NORMAL})

    def _added(self, entries: list[tuple[int, str, int]]) -> list[dict[str, Any]]:
        """The tokens that are matched in text as they stand. Most of Phi-3's take whitespace along."""
        name = self.keys.get("general.name", text, "").lower()
        is_phi3 = "phi-3" in name or "phi3" in name
        return [
            build.added_token(id, token, special=kind != Kind.USER_DEFINED)
            | {"rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")}
            for id, token, kind in entries
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]

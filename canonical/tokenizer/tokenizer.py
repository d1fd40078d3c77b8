"""A tokenizer that reads nothing until it is asked, and then keeps only its vocabulary."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...common.coded import Coded
from ...common.errors import InputError, UnsupportedError, WeightcastError, listing
from . import build, compatibility, library
from .narrowing import can_be_narrowed, narrowed
from .settings import ROLES, Settings
from .spec import Outline, Spec, merge_lines, merge_pairs, outline
from .spelling import Spelling, Token, read_added_token, read_token

LARGE_VOCABULARY = 1 << 16
"""Up to this size, the `tokenizers` library loads one in under 100 MB."""


class Tokenizer:
    """Readers make one from functions, each called only when its result is needed.

    `load` gives a fresh parsed tokenizer.json (`build` makes one from parts), `settings` what lies beside it, and
    `originals` those of the source's files that transformers can use as they are. `origin` is for messages.
    """

    def __init__(
        self,
        kind: str | Callable[[], str],
        origin: str,
        load: Callable[[], Spec],
        settings: Callable[[], Settings] = Settings,
        originals: Callable[[], Mapping[str, bytes]] = dict,
    ) -> None:
        self.origin = origin
        self._kind, self._load, self._load_settings, self.originals = kind, load, settings, originals
        self._extended = False
        self._lean_codec: tuple[frozenset[str], Any] = frozenset(), None
        """That of the latest `for_texts`, with its texts."""

    def __repr__(self) -> str:
        return f"<Tokenizer from {self.origin}>"

    @property
    def kind(self) -> str:
        """The kind of file that it was read from."""
        return self._kind if isinstance(self._kind, str) else self._kind()

    @property
    def size(self) -> int:
        """One more than the highest id."""
        return len(self.spellings)

    @property
    def spellings(self) -> Sequence[str | None]:
        """Each id's spelling. None where an id has no token."""
        return self._outline.spellings

    @property
    def spelling(self) -> Spelling:
        if self._outline.spelling is None:
            raise UnsupportedError(
                f"{self.origin} is neither byte-level nor sentencepiece-style, so the bytes of its tokens are unknown. "
                "Export to hf or trtllm, which copy it as it is."
            )
        return self._outline.spelling

    @property
    def pipeline(self) -> Spec:
        """The parsed tokenizer.json without its vocabulary and merges. It must not be changed."""
        return self._outline.pipeline

    @property
    def added_ids(self) -> list[int]:
        """The tokens that are matched in text as they are spelled. The special ones are among them."""
        return sorted(self._outline.added)

    @property
    def special_ids(self) -> list[int]:
        return sorted(id for id, special in self._outline.added.items() if special)

    @property
    def bos_id(self) -> int | None:
        return self.roles["bos"]

    @property
    def eos_id(self) -> int | None:
        return self.roles["eos"]

    @property
    def unk_id(self) -> int | None:
        return self.roles["unk"]

    @property
    def pad_id(self) -> int | None:
        return self.roles["pad"]

    @property
    def role_tokens(self) -> dict[str, str | None]:
        """The spellings of those, under transformers' names: bos_token and so on."""
        return {f"{role}_token": self.spellings[id] for role, id in self.roles.items() if id is not None}

    @property
    def adds_bos(self) -> bool:
        """Whether a plain prompt starts with `bos_id`."""
        stated = self.settings.adds_bos
        return self.bos_id is not None and (self._outline.first_id is not None if stated is None else stated)

    @property
    def appended_ids(self) -> tuple[int, ...]:
        """The tokens that transformers puts after a plain text. `encode`, which is for prompts, does not."""
        stated, last_ids = self.settings.adds_eos, self._outline.last_ids
        if stated and not last_ids and self.eos_id is not None:
            return (self.eos_id,)
        return () if stated is False else last_ids

    @property
    def chat_template(self) -> str | None:
        """It needs no variables beyond the messages, BOS and EOS."""
        template = self.settings.chat_template
        return template and compatibility.self_contained(template, self.settings.named_tokens)

    @property
    def named_templates(self) -> dict[str, str]:
        """The chat templates besides `chat_template`, by name, and as self-contained."""
        templates, tokens = self.settings.named_templates, self.settings.named_tokens
        return {name: compatibility.self_contained(template, tokens) for name, template in templates.items()}

    @property
    def only_in_files(self) -> Sequence[str]:
        """The settings that have their effect only where `files` are written, or where a plan says that it has them."""
        appending = ["add_eos_token"] if self.appended_ids else []
        return [*appending, *self.settings.only_in_files, *(f"chat template {name}" for name in self.named_templates)]

    @cached_property
    def settings(self) -> Settings:
        """What lies beside the vocabulary, as it was stated."""
        return self._load_settings()

    def with_settings(self, **changes: Any) -> Tokenizer:
        """A copy with other values for fields of `Settings` that leave the vocabulary as it is."""
        changed = copy.copy(self)
        changed.settings = replace(self.settings, **changes)
        return changed

    def warnings(self) -> Iterator[str]:
        """Where transformers may read these files otherwise."""
        if self.kind == "tokenizer.json":
            adds_a_token = self._outline.first_id is not None
            yield from compatibility.disagreements(self.settings, self.pipeline, adds_a_token, self.origin)
        stated = [*self.settings.special_spellings, *(token["content"] for token in self.settings.added)]
        if absent := sorted(set(stated).difference(self.spellings)):
            yield Coded(
                "tokenizer-token-absent",
                f"The files beside {self.origin} name tokens that it lacks: {listing(map(repr, absent))}. "
                "transformers gives them new ids, which the model was not trained on; weightcast gives them none.",
            )

    def id_of(self, spelling: str) -> int | None:
        try:
            return self.spellings.index(spelling)
        except ValueError:
            return None

    def ids_beyond(self, rows: int) -> dict[int, str]:
        """The spelling, by id, of each token that an embedding of `rows` rows has no row for."""
        return {id: text for id, text in enumerate(self.spellings[rows:], rows) if text is not None}

    def tokens(self) -> list[Token | None]:
        """Each id's token. None where an id has none."""
        return list(self.each_token())

    def each_token(self) -> Iterator[Token | None]:
        """`tokens`, one at a time."""
        spelling, added = self.spelling, self._outline.added
        for id, text in enumerate(self.spellings):
            token = None if text is None else read_token(text, spelling)
            is_added = id in added and token is not None and token.kind != "byte"
            yield read_added_token(text or "", added[id], spelling) if is_added else token

    def each_merge(self) -> Iterator[tuple[str, str]]:
        """Pairs of spellings, the first to be applied first."""
        with self._damage():
            yield from merge_pairs(self._read(), self.origin)

    def merge_lines(self) -> str:
        """The merges of a byte-level tokenizer, one "left right" to a line."""
        with self._damage():
            return merge_lines(self._read(), self.origin)

    def spec(self) -> Spec:
        """A fresh parsed tokenizer.json. It is not kept, as Llama 3's takes 100 MB."""
        spec = self.lazy_spec()
        if "merges" in spec["model"]:
            with self._damage():
                spec["model"]["merges"] = list(spec["model"]["merges"])
        return spec

    def lazy_spec(self) -> Spec:
        """As `spec`, but its merges may be an iterable that can be read only once."""
        with self._damage():
            spec = self._read()
            lacks_bos = self.adds_bos and not spec.get("post_processor")
            has_spare_bos = not self.adds_bos and self._outline.first_id is not None
            if lacks_bos or has_spare_bos or self.appended_ids != self._outline.last_ids:
                spec["post_processor"] = self._post_processor()
        return spec

    def _post_processor(self) -> build.Step | None:
        first_ids = [self.bos_id] if self.adds_bos and self.bos_id is not None else []
        before, after = ({self.spellings[id] or "": id for id in ids} for ids in (first_ids, self.appended_ids))
        return build.enclosing(before, after) if before or after else None

    def json(self) -> bytes:
        """tokenizer.json with every token in it: the source's own file, unless its neighbours add some."""
        original = self.originals().get("tokenizer.json")
        return original if original and self._outline and not self._extended else self._dump(self.spec())

    def files(self) -> dict[str, bytes]:
        """The files from which transformers 4 and 5 load this tokenizer, by name."""
        files = dict(self.originals())
        if "tokenizer.json" not in files:
            files["tokenizer.json"] = self._dump(self.spec())
        with self._damage():
            config = json.loads(files.get("tokenizer_config.json", "{}"))
        written = compatibility.for_transformers_4_and_5(config)
        if not config.get("tokenizer_class"):  # Else transformers picks a class by the model, with its own rules.
            written |= self._config()
            written |= {"chat_template": config["chat_template"]} if config.get("chat_template") else {}
        if written != config:
            files["tokenizer_config.json"] = self._dump(written, indent=2)
        return files

    def backend(self) -> Any:
        """A new `tokenizers.Tokenizer`."""
        return self._backend_of(self.json())

    def for_texts(self, texts: Sequence[str]) -> Tokenizer:
        """One that takes little memory, but is right only in encoding these texts and decoding their ids."""
        if self.size <= LARGE_VOCABULARY or not can_be_narrowed(self.pipeline["model"]):
            return self

        def spell(spec: Spec) -> Iterator[str]:
            codec = library.compiled(self._backend_of(self._dump(spec)))
            ids = (id for text in texts for id in codec.encode(text, add_special_tokens=False).ids)
            return (self.spellings[id] or "" for id in ids)

        if not (self._lean_codec[1] and self._lean_codec[0].issuperset(texts)):
            with self._damage():
                spec = narrowed(self.lazy_spec(), self.origin, spell)
            self._lean_codec = frozenset(texts), library.compiled(self._backend_of(self._dump(spec)))
        lean = copy.copy(self)
        lean._codec = self._lean_codec[1]
        return lean

    def _backend_of(self, data: bytes) -> Any:
        with self._damage(f"tokenizers {library.version()} cannot load it"):
            return library.load(data)

    def encode(self, text: str, add_bos: bool | None = None) -> list[int]:
        """By default BOS comes first if `adds_bos`. A chat template writes its own, so pass False after one."""
        with self._damage("it cannot encode this text"):
            ids: list[int] = self._codec.encode(text, add_special_tokens=False).ids
        first = self.bos_id if (self.adds_bos if add_bos is None else add_bos) else None
        return ids if first is None else [first, *ids]

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        """Ids without a token give no text."""
        known = [int(id) for id in ids if 0 <= id < self.size and self.spellings[id] is not None]
        with self._damage("it cannot decode these ids"):
            return str(self._codec.decode(known, skip_special_tokens=skip_special))

    @cached_property
    def _codec(self) -> Any:
        return library.compiled(self.backend())

    @cached_property
    def _outline(self) -> Outline:
        with self._damage():
            return outline(self._read(), self.origin)

    @cached_property
    def roles(self) -> dict[str, int | None]:
        """The id for each key of `ROLES`."""
        special = {self.spellings[id]: id for id in self.special_ids}
        named: dict[str, str | int | None] = {
            role: next((special[text] for text in custom if text in special), None) for role, custom in ROLES.items()
        }
        if (unk := self.pipeline["model"].get("unk_token") or self.pipeline["model"].get("unk_id")) is not None:
            named["unk"] = unk
        named |= self.settings.roles
        if self._outline.first_id is not None and not self.settings.roles.get("bos"):
            named["bos"] = self._outline.first_id
        ids = {role: self.id_of(token) if isinstance(token, str) else token for role, token in named.items()}
        return {role: id if type(id) is int and 0 <= id < self.size else None for role, id in ids.items()}

    def _read(self) -> Spec:
        """The loaded spec, with the tokens that only the settings name."""
        spec = self._load()
        added, vocab = spec.get("added_tokens") or [], spec["model"]["vocab"]
        known = {token["id"] for token in added}
        further = [token for token in self.settings.added if token["id"] not in known]
        if isinstance(vocab, dict):  # A token that is only named as special is matched whole too.
            whole = {token["content"] for token in (*added, *further)}
            plain = (text for text in self.settings.special_spellings if text in vocab and text not in whole)
            further += [build.added_token(vocab[text], text) for text in plain]
        if further:
            self._extended = True
            spec["added_tokens"] = added = sorted([*added, *further], key=lambda token: token["id"])
            if isinstance(vocab, dict):  # The library numbers added tokens anew unless the model has them too.
                taken = set(vocab.values())
                vocab.update({token["content"]: token["id"] for token in added if token["id"] not in taken})
        return spec

    def _config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"tokenizer_class": compatibility.FAST_CLASS, "clean_up_tokenization_spaces": False}
        config["model_input_names"] = ["input_ids", "attention_mask"]
        if self.named_templates:
            templates = {"default": self.chat_template, **self.named_templates}
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
        elif self.chat_template:
            config["chat_template"] = self.chat_template
        return config | self.role_tokens

    def _dump(self, value: Any, indent: int | None = None) -> bytes:
        with self._damage():
            return json.dumps(value, ensure_ascii=False, indent=indent).encode()

    @contextmanager
    def _damage(self, what: str = "it is not a sound tokenizer") -> Iterator[None]:
        """Turn whatever a malformed file causes into one message.

        Checking each of half a million entries first would take longer than using them. The library raises plain
        exceptions, and its panics are not even those.
        """
        try:
            yield
        except (WeightcastError, MemoryError):
            raise
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise InputError(
                f"{self.origin}: {what} ({cause:.200}). Download it again, or give another with --tokenizer PATH."
            ) from None

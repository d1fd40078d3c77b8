"""The token list. OpenNMT-py knows tokens by their spelling alone, and its special ones by fixed spellings."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...canonical.model import DecoderModel
from ...canonical.tokenizer import Spelling, Tokenizer
from ...canonical.tokenizer.spelling import SPACE, spell_bytes
from ...common.coded import Coded
from ...common.errors import UnsupportedError, listing

PAD, STOP, UNKNOWN = "<blank>", "</s>", "<unk>"
_FILLER = "averyunlikelytoken"
_RESERVED = re.compile("reserved|unused|placeholder|<SPECIAL_|<control_")
_NOT_IN_UTF8 = (*range(0xFF, 0xF4, -1), 0xC1, 0xC0)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    """Unique, and without spaces: OpenNMT-py drops a duplicate and passes tokens around as one string."""
    start: str
    """What goes before every prompt. Empty for nothing."""
    warnings: list[Coded]
    notes: list[str]


def vocabulary(model: DecoderModel, tokenizer: Tokenizer, spelling: Spelling | None) -> Vocabulary:
    rows = model.config.vocab_size
    names = _spelled(tokenizer, spelling)[:rows]
    names += [None] * (rows - len(names))
    stops = _stop_ids(model, tokenizer, names)
    warnings, notes = [], []
    if stops[1:]:
        others = ", ".join(repr(names[id] or id) for id in stops[1:])
        warnings.append(
            Coded(
                "stop-ids-lost",
                f"OpenNMT-py has one stop token: it stops at {names[stops[0]] or stops[0]!r}, not at {others}.",
            )
        )
    if stops and names[stops[0]] not in (STOP, None):
        notes.append(f"The stop token {names[stops[0]]!r} is spelled {STOP} here, in prompts too.")

    in_use = {*stops, tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id}
    spare = (id for id in dict.fromkeys(_spare_ids(names, tokenizer, spelling)) if id not in in_use)
    blank = next(spare, None)
    if blank is None and (nul := _byte_token(0, spelling)) in names and names.index(nul) not in in_use:
        blank = names.index(nul)
        notes.append(
            f"{PAD}, which OpenNMT-py hides from attention, has the id of the NUL byte: keep it out of prompts."
        )
    if blank is None:
        blank, names = rows, [*names, None]
        notes.append(f"No token could be spared for {PAD}, so it has a row of its own: there are {rows + 1} logits.")
    fixed = {PAD: blank, STOP: stops[0] if stops else next(spare, None)}
    if UNKNOWN not in names:
        fixed[UNKNOWN] = next(spare, None)

    tokens = _unique(names, fixed)
    start = tokens[tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else ""
    return Vocabulary(tokens, start, warnings, notes)


def _stop_ids(model: DecoderModel, tokenizer: Tokenizer, names: list[str | None]) -> list[int]:
    """First comes the one at which OpenNMT-py is to stop."""
    stops = [id for id in model.generation.stop_ids or [tokenizer.eos_id] if id is not None and 0 <= id < len(names)]
    if "eos_token_id" in model.origin.overrides:
        return stops
    stated = model.checkpoint.generation.stop_ids if model.checkpoint else stops
    if len(set(stops) & set(stated)) > 1:
        choices = listing(f"{id} for {names[id]!r}" for id in stops)
        raise UnsupportedError(
            "OpenNMT-py has one stop token, and would run past this model's others. "
            f"Name the one that ends its replies with --set eos_token_id=N: {choices}."
        )
    # Where the tokenizer has another end token than the config, a fine-tune has brought it in.
    return sorted(stops, key=lambda id: id != tokenizer.eos_id)


def _spelled(tokenizer: Tokenizer, spelling: Spelling | None) -> list[str | None]:
    """Added tokens are literal text, and must be spelled like the others for OpenNMT-py to turn them back into text."""
    names = list(tokenizer.spellings)
    for id in tokenizer.added_ids if spelling == "byte-level" else ():
        names[id] = spell_bytes((names[id] or "").encode())
    return [name.replace(" ", SPACE) if name else None for name in names]


def _spare_ids(names: list[str | None], tokenizer: Tokenizer, spelling: Spelling | None) -> Iterator[int]:
    """The ids that no prompt holds."""
    special = [id for id in tokenizer.special_ids if id < len(names)]
    yield from (id for id in reversed(range(len(names))) if names[id] is None)
    yield from (id for id in special if id == tokenizer.pad_id and "pad" in (names[id] or "").lower())
    yield from (id for id in reversed(special) if _RESERVED.search(names[id] or ""))
    impossible = {_byte_token(byte, spelling) for byte in _NOT_IN_UTF8}
    yield from (id for id in reversed(range(len(names))) if names[id] in impossible)


def _byte_token(byte: int, spelling: Spelling | None) -> str:
    return spell_bytes(bytes([byte])) if spelling == "byte-level" else f"<0x{byte:02X}>"


def _unique(names: list[str | None], fixed: dict[str, int | None]) -> list[str]:
    """Give the ids of `fixed` their spellings, and a filler to each other id that has none or one that is taken."""
    taken = set(fixed)
    fillers = (name for n in itertools.count() if (name := f"{_FILLER}{n}") not in taken)
    tokens = []
    for given in names:
        tokens.append(given if given and given not in taken else next(fillers))
        taken.add(tokens[-1])
    for spelling, id in fixed.items():
        if id is not None:
            tokens[id] = spelling
    return tokens

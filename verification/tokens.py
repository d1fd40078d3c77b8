"""Step 5: an export's tokenizer and stop ids against the source's. No logits show a fault in these."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ..canonical.model import Model
from ..canonical.tokenizer import Tokenizer
from ..common.errors import InputError, UnsupportedError, listing
from ..readers.yalm.tokenizer import GREEDY, entry_of, read_table
from .report import Step, first_difference, judged
from .sample import TEXTS
from .structure import Export
from .vocabulary import check_vocabulary


def check_tokens(export: Export, source: Model) -> Step:
    ours, theirs = export.model.tokenizer, source.tokenizer
    if theirs is None:
        return Step("not checked", "the source has no tokenizer; give one with --tokenizer")
    expected = [theirs.encode(text) for text in texts_for(theirs)]  # The source's own faults are not the export's.
    try:
        if export.target == "opennmt":
            return check_vocabulary(export, source, theirs)
        if ours is None:
            return Step("not checked", "the export holds no tokenizer")
        if ours.kind == GREEDY:
            return _check_table(export, ours, source, expected)
        faults = [*_tokenizer_faults(ours, theirs, expected), *_stop_faults(export, ours, source)]
    except InputError as error:
        faults = [str(error)]
    return judged(f"{theirs.size:,} tokens, the ids of {len(expected)} texts, and the stop ids match", faults)


def texts_for(tokenizer: Tokenizer) -> list[str]:
    return [*TEXTS, "a".join(tokenizer.spellings[id] or "" for id in tokenizer.special_ids[:32])]


def _tokenizer_faults(ours: Tokenizer, theirs: Tokenizer, expected: list[list[int]]) -> Iterator[str]:
    if fault := first_difference(ours.spellings, theirs.spellings):
        yield f"{ours.origin}: token {fault}"
    if ours.json() != theirs.json():
        with suppress(UnsupportedError):  # Not every kind of tokenizer has merges.
            if fault := first_difference(ours.merges(), theirs.merges()):
                yield f"{ours.origin}: merge {fault}"
    for text, ids in zip(texts_for(theirs), expected, strict=True):
        if fault := first_difference(ours.encode(text), ids):
            yield f"{ours.origin}: in the text {text[:30]!r}, the id at place {fault}"
            break
    if ours.chat_template != theirs.chat_template:
        yield f"{ours.origin}: the chat template is {'not that of the source' if ours.chat_template else 'missing'}."


def _stop_faults(export: Export, tokenizer: Tokenizer, source: Model) -> Iterator[str]:
    ours = set(export.model.generation.stop_ids or {tokenizer.eos_id} - {None})
    theirs = set(source.generation.stop_ids)
    if theirs and not theirs <= ours <= theirs | {source.require_tokenizer("verify").eos_id}:
        yield f"{export.location} stops at the ids [{listing(ours)}], but the source at [{listing(theirs)}]."


def _check_table(export: Export, ours: Tokenizer, source: Model, expected: list[list[int]]) -> Step:
    """A .yalm file from upstream's converter, which has each token's bytes and no more."""
    theirs, generation = source.require_tokenizer("verify"), export.model.generation
    table = read_table(export.location)
    wanted = [*map(entry_of, theirs.tokens()), *[b""] * len(table)][: len(table)]
    faults = [f"{export.location}: token {fault}"] if (fault := first_difference(table, wanted)) else []
    stop_ids = (*source.generation.stop_ids, theirs.eos_id)
    if source.generation.stop_ids and not set(generation.stop_ids[:1]) & set(stop_ids):
        faults.append(f"{export.location}: eos_token_id is none of the source's, [{listing(stop_ids[:-1])}].")
    if source.generation.bos_id is not None and generation.bos_id not in (source.generation.bos_id, theirs.bos_id):
        faults.append(f"{export.location}: bos_token_id is {generation.bos_id}, not {source.generation.bos_id}.")
    texts = texts_for(theirs)
    alike = sum(ours.encode(text, theirs.adds_bos) == ids for text, ids in zip(texts, expected, strict=True))
    limits = [f"yalm splits text by longest match, which gives the source's ids for {alike} of {len(texts)} texts."]
    if missed := set(source.generation.stop_ids) - set(generation.stop_ids):
        limits.append(f"yalm does not stop at the ids {listing(sorted(missed))}.")
    return judged(f"{len(table):,} tokens and the stop id match", faults, limits=tuple(limits))

"""Step 5: an export's tokenizer and stop ids against the source's. No logits show a fault in these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

from ..canonical.model import Model
from ..canonical.tokenizer import Tokenizer
from ..common.errors import InputError, UnsupportedError, listing
from .export import Export
from .report import Step, first_difference, judged
from .sample import TEXTS


def check_tokens(export: Export, source: Model, check: Callable[[Export, Model, Tokenizer], Step]) -> Step:
    """Runs a target's own `check`."""
    theirs = source.tokenizer
    if theirs is None:
        return Step("not checked", "the source has no tokenizer; give one with --tokenizer")
    for text in texts_for(theirs):  # Outside the `try`: the source's own faults are not the export's.
        theirs.encode(text)
    try:
        return check(export, source, theirs)
    except InputError as error:
        return judged("", [str(error)])


def compare_tokenizers(export: Export, source: Model, theirs: Tokenizer) -> Step:
    """The check for an export that holds a whole tokenizer."""
    ours = export.model.tokenizer
    if ours is None:
        return Step("not checked", "the export holds no tokenizer")
    faults = [*_tokenizer_faults(ours, theirs), *_stop_faults(export, ours, source)]
    return judged(f"{theirs.size:,} tokens, the ids of {len(texts_for(theirs))} texts, and the stop ids match", faults)


def texts_for(tokenizer: Tokenizer) -> list[str]:
    return [*TEXTS, "a".join(tokenizer.spellings[id] or "" for id in tokenizer.special_ids[:32])]


def _tokenizer_faults(ours: Tokenizer, theirs: Tokenizer) -> Iterator[str]:
    if fault := first_difference(ours.spellings, theirs.spellings):
        yield f"{ours.origin}: token {fault}"
    if ours.json() != theirs.json():
        with suppress(UnsupportedError):  # Not every kind of tokenizer has merges.
            if fault := first_difference(ours.merges(), theirs.merges()):
                yield f"{ours.origin}: merge {fault}"
    for text in texts_for(theirs):
        if fault := first_difference(ours.encode(text), theirs.encode(text)):
            yield f"{ours.origin}: in the text {text[:30]!r}, the id at place {fault}"
            break
    if ours.chat_template != theirs.chat_template:
        yield f"{ours.origin}: the chat template is {'not that of the source' if ours.chat_template else 'missing'}."


def _stop_faults(export: Export, tokenizer: Tokenizer, source: Model) -> Iterator[str]:
    ours = set(export.model.generation.stop_ids or {tokenizer.eos_id} - {None})
    theirs = set(source.generation.stop_ids)
    if theirs and not theirs <= ours <= theirs | {source.require_tokenizer("verify").eos_id}:
        yield f"{export.location} stops at the ids [{listing(ours)}], but the source at [{listing(theirs)}]."

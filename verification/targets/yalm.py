"""The verification rules of a .yalm file, in either profile."""

from __future__ import annotations

from ...canonical.model import Model
from ...canonical.tokenizer import Tokenizer
from ...common.errors import listing
from ...readers.yalm.model import read_as_stored
from ...readers.yalm.tokenizer import GREEDY, entry_of, read_table
from ..export import Export
from ..report import Step, first_difference, judged
from ..rules import TargetRules
from ..sample import texts_for
from ..shortfalls import context_cut_to_window
from ..tokens import compare_tokenizers


def _check_tokens(export: Export, source: Model, theirs: Tokenizer) -> Step:
    ours = export.model.tokenizer
    if ours is not None and ours.kind == GREEDY:
        return _check_table(export, ours, source, theirs)
    return compare_tokenizers(export, source, theirs)


def _check_table(export: Export, ours: Tokenizer, source: Model, theirs: Tokenizer) -> Step:
    """A .yalm file from upstream's converter, which has each token's bytes and no more."""
    generation = export.model.generation
    table = read_table(export.location)
    wanted = [*map(entry_of, theirs.each_token()), *[b""] * len(table)][: len(table)]
    faults = [f"{export.location}: token {fault}"] if (fault := first_difference(table, wanted)) else []
    stop_ids = (*source.generation.stop_ids, theirs.eos_id)
    if source.generation.stop_ids and not set(generation.stop_ids[:1]) & set(stop_ids):
        faults.append(f"{export.location}: eos_token_id is none of the source's, [{listing(stop_ids[:-1])}].")
    if source.generation.bos_id is not None and generation.bos_id not in (source.generation.bos_id, theirs.bos_id):
        faults.append(f"{export.location}: bos_token_id is {generation.bos_id}, not {source.generation.bos_id}.")
    texts = texts_for(theirs)
    alike = sum(ours.encode(text, theirs.adds_bos) == theirs.encode(text) for text in texts)
    shortfalls = [f"yalm splits text by longest match, which gives the source's ids for {alike} of {len(texts)} texts."]
    if missed := set(source.generation.stop_ids) - set(generation.stop_ids):
        shortfalls.append(f"yalm does not stop at the ids {listing(sorted(missed))}.")
    return judged(f"{len(table):,} tokens and the stop id match", faults, limits=tuple(shortfalls))


RULES = TargetRules(
    open_as_stored=lambda file, source: Export(file, read_as_stored(file)),
    shortfalls=(context_cut_to_window,),
    check_tokens=_check_tokens,
)

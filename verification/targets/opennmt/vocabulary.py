"""Step 5 for OpenNMT-py, which keeps a list of spellings, and finds its special tokens by names of its own."""

from __future__ import annotations

from collections.abc import Iterator

from ....canonical.model import Model
from ....canonical.tokenizer import Tokenizer
from ....canonical.tokenizer.spelling import SPACE, spell_bytes
from ....common.errors import listing
from ....readers.opennmt.files import Vocabulary, read_saved
from ....readers.opennmt.tokenizer import read_merges, subword_model
from ...export import Export
from ...report import Step, first_difference, judged
from ...sample import PROSE, TEXTS

_RESERVED = ("<blank>", "<unk>", "<s>", "</s>")


def check_vocabulary(export: Export, source: Model, tokenizer: Tokenizer) -> Step:
    file, vocabulary = export.location, read_saved(export.location).vocabulary
    used = {id for text in TEXTS for id in tokenizer.encode(text, add_bos=False)}
    found = (*_renamings(vocabulary, tokenizer, used), *_roles(vocabulary, source, tokenizer))
    faults, not_checked = [f"{file}: {fault}" for fault in found], []
    if merges := subword_model(file, "bpe"):
        if fault := first_difference(read_merges(merges), map(" ".join, tokenizer.each_merge())):
            faults.append(f"{merges}: merge {fault}")
    elif (ours := export.model.tokenizer) is None:
        not_checked.append("The ids of any text, as there is no subword model beside the checkpoint.")
    elif fault := first_difference(_prose_ids(ours.for_texts([PROSE])), _prose_ids(tokenizer)):
        faults.append(f"{ours.origin}: in plain prose, the id at place {fault}")
    shortfalls = ["OpenNMT-py's transforms split text by rules of their own, so some texts get other ids."]
    if missed := [id for id in source.generation.stop_ids if id != vocabulary.id_of("</s>")]:
        shortfalls.append(f"OpenNMT-py has one stop token, and does not stop at the ids {listing(missed)}.")
    summary = f"{len(vocabulary.tokens):,} tokens, the start token and the stop id match"
    return judged(summary, faults, limits=tuple(shortfalls), not_checked=tuple(not_checked))


def _prose_ids(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(PROSE, add_bos=False)


def _renamings(vocabulary: Vocabulary, tokenizer: Tokenizer, used: set[int]) -> Iterator[str]:
    """A token that text needs keeps its spelling, short of the spaces that OpenNMT-py cannot hold."""
    for id, (ours, theirs) in enumerate(zip(vocabulary.tokens, tokenizer.spellings, strict=False)):
        if ours == theirs or theirs is None:
            continue
        spellings = (theirs, spell_bytes(theirs.encode()), theirs.replace(" ", SPACE))
        if ours in spellings or (ours in _RESERVED and (id not in used or id == tokenizer.unk_id)):
            continue
        gave_way = ours.startswith("averyunlikelytoken") and any(other in vocabulary.tokens for other in spellings)
        if not gave_way:
            yield f"token {id} is {ours!r}, but the source's is {theirs!r}."
            return


def _roles(vocabulary: Vocabulary, source: Model, tokenizer: Tokenizer) -> Iterator[str]:
    stop_id, stop_ids = vocabulary.id_of("</s>"), source.generation.stop_ids
    if stop_ids and (stop_id is None or stop_id not in (*stop_ids, tokenizer.eos_id)):
        yield f"</s> has the id {stop_id}, but the source stops at [{listing(stop_ids)}]."
    start, expected = vocabulary.id_of(vocabulary.start), tokenizer.bos_id if tokenizer.adds_bos else None
    if (start if vocabulary.start else None) != expected:
        wanted = "nothing" if expected is None else f"the id {expected}"
        yield f"decoder_start_token is {vocabulary.start!r}, but the source puts {wanted} before a prompt."
    if vocabulary.hidden_id in (*stop_ids, expected):
        yield f"the padding token has the id {vocabulary.hidden_id}, which prompts hold: attention would not see it."

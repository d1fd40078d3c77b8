"""Step 5: an export's tokenizer and stop ids against the source's. No logits show a fault in these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

from ..canonical.model import Model
from ..canonical.tokenizer import Tokenizer
from ..canonical.tokenizer.spec import steps
from ..common.errors import InputError, UnsupportedError, listing
from ..runtime_formats.checks import AGAIN
from .export import Export
from .report import Step, first_difference, judged
from .sample import lean_tokenizer, texts_for

_RESPELLED_STEPS = ("Prepend", "Replace")
"""transformers 5 saves these steps of a normalizer as a pre-tokenizer."""


def check_tokens(export: Export, source: Model, check: Callable[[Export, Model, Tokenizer], Step]) -> Step:
    """Runs a target's own `check`. The source's tokenizer that it is given can encode only `texts_for` it."""
    theirs = source.tokenizer
    if theirs is None:
        return Step("not checked", "the source has no tokenizer; give one with --tokenizer")
    theirs = lean_tokenizer(source, theirs)
    for text in texts_for(theirs):  # Outside the `try`: the source's own faults are not the export's.
        theirs.encode(text)
    try:
        return check(export, source, theirs)
    except InputError as error:
        return judged("", [str(error)])


def compare_tokenizers(
    export: Export, source: Model, theirs: Tokenizer, *, rows: int | None = None, has_merges: bool = True
) -> Step:
    """The check for an export that holds a whole tokenizer, or its first `rows` tokens."""
    ours = export.model.tokenizer
    if ours is None:
        return Step("not checked", "the export holds no tokenizer")
    faults = [*_tokenizer_faults(ours, theirs, rows, has_merges), *_stop_faults(export, ours, source)]
    return judged(f"{theirs.size:,} tokens, the ids of {len(texts_for(theirs))} texts, and the stop ids match", faults)


def require_tokenizer(export: Export, source: Model, theirs: Tokenizer) -> Step:
    """`compare_tokenizers`, for a consumer that needs a tokenizer. A manifest may show that there was none."""
    if export.model.tokenizer is None and export.manifest is None:
        return judged("", [f"{export.location} holds no tokenizer, although the source has one. {AGAIN}"])
    return compare_tokenizers(export, source, theirs)


def _tokenizer_faults(ours: Tokenizer, theirs: Tokenizer, rows: int | None, has_merges: bool) -> Iterator[str]:
    if fault := first_difference(ours.spellings, theirs.spellings[:rows]):
        yield f"{ours.origin}: token {fault}"
    have_equal_merges = has_merges and (_are_one_file(ours, theirs) or _have_equal_merge_lines(ours, theirs))
    if has_merges and not have_equal_merges:
        with suppress(UnsupportedError):  # Not every kind of tokenizer has merges.
            if fault := first_difference(ours.each_merge(), theirs.each_merge()):
                yield f"{ours.origin}: merge {fault}"
    if ours.kind == "tokenizer.json":
        yield from _lost_steps(ours, theirs)
    if not (have_equal_merges and _besides_merges(ours) == _besides_merges(theirs)):
        yield from _encoding_faults(ours, theirs, texts_for(theirs, rows))
    for stage in ("truncation", "padding"):  # Our own encoding switches both off, and the consumer's does not.
        if ours.pipeline.get(stage) and ours.pipeline.get(stage) != theirs.pipeline.get(stage):
            yield f"{ours.origin}: it has a {stage} that the source's lacks."
    for role, name in (("bos", "start"), ("eos", "end")):
        if theirs.roles[role] is not None and ours.roles[role] != theirs.roles[role]:
            yield f"{ours.origin}: the {name} token has the id {ours.roles[role]}, not {theirs.roles[role]}."
    if ours.chat_template != theirs.chat_template:
        yield f"{ours.origin}: the chat template is {'not that of the source' if ours.chat_template else 'missing'}."


def _besides_merges(tokenizer: Tokenizer) -> tuple[object, ...]:
    """All else that decides its ids. Where that is equal too, the export's tokenizer need not be loaded."""
    return tokenizer.spellings, tokenizer.pipeline, tokenizer.adds_bos, tokenizer.bos_id


def _encoding_faults(ours: Tokenizer, theirs: Tokenizer, texts: list[str]) -> Iterator[str]:
    ours = ours.for_texts(texts)
    for text in texts:
        ids = theirs.encode(text)
        if fault := first_difference(ours.encode(text), ids):
            yield f"{ours.origin}: in the text {text[:30]!r}, the id at place {fault}"
            return
        if (got := ours.decode(ids)) != (wanted := theirs.decode(ids)):
            yield f"{ours.origin}: its decoder gives {got[:30]!r}, where the source's gives {wanted[:30]!r}."
            return


def _lost_steps(ours: Tokenizer, theirs: Tokenizer) -> Iterator[str]:
    """What our texts may not show: tokenizers 1.x, for one, needs no decoder for bytes, though transformers does."""
    for stage in ("normalizer", "decoder"):
        kept, wanted = ({step.get("type") for step in steps(each.pipeline.get(stage))} for each in (ours, theirs))
        respelled = _RESPELLED_STEPS if stage == "normalizer" else ()
        if lost := wanted.difference(kept, respelled):
            yield f"{ours.origin}: its {stage} lacks the source's {listing(lost)}."
    unwanted = () if theirs.adds_bos else (theirs.role_tokens.get("bos_token"),)
    if tokens := _added_around_a_text(theirs).difference(_added_around_a_text(ours), unwanted):
        yield f"{ours.origin}: its post_processor does not add {listing(tokens)} to a text, as the source's does."


def _added_around_a_text(tokenizer: Tokenizer) -> set[str]:
    added: set[str] = set()
    for step in steps(tokenizer.pipeline.get("post_processor")):
        added.update(piece["SpecialToken"]["id"] for piece in step.get("single", ()) if "SpecialToken" in piece)
        added.update(step[role][0] for role in ("cls", "sep") if role in step)
    return added


def _are_one_file(ours: Tokenizer, theirs: Tokenizer) -> bool:
    file = ours.originals().get("tokenizer.json")
    return file is not None and file == theirs.originals().get("tokenizer.json")


def _have_equal_merge_lines(ours: Tokenizer, theirs: Tokenizer) -> bool:
    """The quick way to find no difference, for the tokenizers whose merges can be written as lines."""
    with suppress(InputError):
        return ours.spelling == "byte-level" and ours.merge_lines() == theirs.merge_lines()
    return False


def _stop_faults(export: Export, tokenizer: Tokenizer, source: Model) -> Iterator[str]:
    ours = set(export.model.generation.stop_ids or {tokenizer.eos_id} - {None})
    theirs = set(source.generation.stop_ids)
    if theirs and not theirs <= ours <= theirs | {source.require_tokenizer("verify").eos_id}:
        yield f"{export.location} stops at the ids [{listing(ours)}], but the source at [{listing(theirs)}]."

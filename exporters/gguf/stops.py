"""The keys for the tokens that end a text: those at which llama.cpp stops, and the one that it appends."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

import numpy as np

from ...canonical.tokenizer import Tokenizer
from ...common.errors import InputError, UnsupportedError, listing
from .statement import Statement

_STOPS_BY_SPELLING = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>"),
}
"""llama.cpp stops at these whatever the file says."""
_STOP_KEYS = ("eos", "eot", "eom", "fim_pad")
_INFILL_KEYS = ("fim_rep", "fim_sep")
"""It stops at these too, but also writes them into the prompts of a model that fills in code."""
_INFILL_TOKEN = re.compile(r"fim.(prefix|begin)|<PRE>|<\|(code_)?prefix\|>")


def state_stops(stop_ids: Sequence[int], tokenizer: Tokenizer, statement: Statement) -> None:
    """Each key holds one id. The whole list is under a key of Ollama's."""
    if not stop_ids:
        raise InputError(
            "The model names no end token, so llama.cpp would stop at an ordinary one. "
            "Give its id with --set eos_token_id=N."
        )
    end = _end_id(stop_ids, tokenizer)
    known = {id for id in stop_ids if id < tokenizer.size and tokenizer.spellings[id] in _STOPS_BY_SPELLING}
    unusual = [end, *(id for id in stop_ids if id != end and id not in known)]
    names = list(_STOP_KEYS)
    if len(unusual) > len(names) and not any(map(_INFILL_TOKEN.search, filter(None, tokenizer.spellings))):
        names += _INFILL_KEYS
    if missed := unusual[len(names) :]:
        fitting = ",".join(str(id) for id in stop_ids if id not in missed)
        raise UnsupportedError(
            f"llama.cpp has keys for {len(names)} stop ids, so it would run past {listing(missed)}. "
            f"Choose those to keep, as with --set {shlex.quote(f'eos_token_id=[{fitting}]')}."
        )
    # The ends of a turn and of a message go to ids that need no key, if none that does is left.
    ordered = [*unusual, *(id for id in stop_ids if id not in unusual)][: max(len(unusual), 3)]
    statement.keys |= {f"tokenizer.ggml.{name}_token_id": id for name, id in zip(names, ordered, strict=False)}
    statement.keys["tokenizer.ggml.eos_token_ids"] = np.array(stop_ids, np.int32)
    statement.keys["tokenizer.ggml.add_eos_token"] = bool(tokenizer.appended_ids)


def _end_id(stop_ids: Sequence[int], tokenizer: Tokenizer) -> int:
    """llama.cpp has one key for the token that it appends, that it stops at, and that templates call eos_token."""
    appended = tokenizer.appended_ids
    if appended in ((), (stop_ids[0],)):
        return stop_ids[0]
    finding = f"{tokenizer.origin} appends {listing(repr(tokenizer.spellings[id]) for id in appended)} to each text"
    templates = (tokenizer.chat_template or "", *tokenizer.named_templates.values())
    if len(appended) > 1 or any("eos_token" in template for template in templates):
        raise UnsupportedError(
            f"{finding}, and llama.cpp can append only the end token. Give one that appends no other with --tokenizer."
        )
    if appended[0] not in stop_ids:
        wider = ",".join(map(str, (*stop_ids, *appended)))
        raise UnsupportedError(
            f"{finding}, and llama.cpp can append only a token that it stops at. "
            f"To make it one, add --set {shlex.quote(f'eos_token_id=[{wider}]')}."
        )
    return appended[0]

"""What `--for ollama` adds to a GGUF file: a Modelfile. docs/reference/ollama.md has the details."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from ....canonical.model import DecoderModel
from ....canonical.tokenizer import Tokenizer
from ....canonical.tokenizer.chat import for_chats
from ....common.coded import Coded
from ....common.errors import InputError, UnsupportedError, listing
from ....runtime_formats.plan import OutputFile, Plan
from ....runtime_formats.quantized.form import FLOATS
from ...serving.cells import cell
from ...travel.card import card_of, licence_texts
from ..fit import Fit, fit
from ..statement import Misfit
from .architectures import (
    OWN_SPLITTING,
    OWN_TEMPLATES,
    RUNS_LLAMA_SERVER,
    TAKE_A_PROJECTOR,
    WIDER_WINDOWS,
    rewritten,
    state_for_ollama,
)
from .go_template import go_template
from .modelfile import Modelfile, can_hold
from .turns import Turns, derive_turns

_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}
_MOST_NAME_CHARACTERS = 80


def tokenizer_for_ollama(tokenizer: Tokenizer, architecture: str, notes: list[str]) -> Tokenizer:
    """Ollama encodes a chat as it does plain text. Its own template for Gemma 4 writes the start token."""
    fitting = for_chats(tokenizer, may_add_bos=architecture != "gemma4")
    if (fitting.adds_bos, fitting.appended_ids) != (tokenizer.adds_bos, tokenizer.appended_ids):
        notes.append("The file's tokenizer leaves out the start or end token that Ollama would wrongly add to a chat.")
    return fitting


def fit_for_ollama(found: Fit, splitting: object, notes: list[str], is_asked_for: bool) -> Fit:
    """The fit with Ollama's keys. Tensors are changed, or the model refused, only if Ollama `is_asked_for`."""
    mended = rewritten(found.model, found.architecture.name)
    is_mendable = mended is not found.model
    if is_asked_for and is_mendable:
        found = fit(mended)
    name = found.architecture.name
    finding = cell("ollama", FLOATS, [name]).refusal  # The table's kinds llama4 and gpt-oss are architectures.
    try:
        state_for_ollama(name, found.model.config, found.statement, splitting)
    except Misfit as misfit:
        finding = f"Before {RUNS_LLAMA_SERVER}, Ollama does not compute this model: its {name} {misfit}."
    if finding and is_asked_for:
        raise UnsupportedError(f"{finding} For a later release, use --for llama.cpp.")
    if finding:
        notes.append(f"{finding} --for ollama mends that." if is_mendable else finding)
    return found


def with_modelfile(
    plan: Plan,
    model: DecoderModel,
    tokenizer: Tokenizer,
    architecture: str,
    splitting: object,
    stem: str,
    projector: OutputFile | None,
) -> Plan:
    """`plan` has the model's GGUF files, whose names start with `stem`, and which hold `tokenizer`."""
    if not can_hold(stem):
        raise InputError(f"A Modelfile cannot name the file {stem!r}. Give it a name of printable characters.")
    caveats = list(_caveats(architecture, tokenizer))
    needs = list(_needs_of_files(plan, architecture, splitting))
    if projector and architecture not in TAKE_A_PROJECTOR:
        raise UnsupportedError(
            f"Before {RUNS_LLAMA_SERVER}, Ollama fails with a projector beside this model. Add --modalities text for "
            "the language model alone. For a later release, use --for llama.cpp."
        )
    turns = None
    if tokenizer.chat_template and architecture not in OWN_TEMPLATES and not model.pooling:
        turns = derive_turns(tokenizer)
        if turns is None:
            needs.append("take only a template in Go's syntax, and none was found that writes this model's prompts")
    lacks = [*turns.lacks, *(f"the chat template {name}" for name in tokenizer.named_templates)] if turns else []
    takes_tools = "tools" in lacks or "tool_use" in tokenizer.named_templates
    start_token = tokenizer.role_tokens["bos_token"] if tokenizer.adds_bos else None
    modelfile = Modelfile(
        files=[file.name for file in (*plan.files, projector) if file],
        requires=RUNS_LLAMA_SERVER if needs or takes_tools else None,
        template=go_template(turns, start_token or "") if turns else None,
        stops=_stops(model, tokenizer, turns),
        parameters=_parameters(model),
        licences=_licences(model),
    )
    caveats += [
        Coded("needs-newer-ollama", f"This needs Ollama {RUNS_LLAMA_SERVER} or later. Earlier releases {need}.")
        for need in needs
    ]
    notes = list(plan.notes)
    if lacks:
        notes.append(
            f"The Modelfile's template is without {listing(lacks, 9)}. From {RUNS_LLAMA_SERVER}, Ollama takes the "
            "model's own template if that has tools or reasoning."
        )
    name = f"{stem}.Modelfile"
    return replace(
        plan,
        files=[*plan.files, OutputFile(name, [modelfile.to_bytes()])],
        usage=lambda path: _usage(os.path.join(os.path.dirname(path), name), stem),
        warnings=[*plan.warnings, *caveats],
        notes=notes,
        sampling=[*plan.sampling, "stop_strings"],
    )


def _needs_of_files(plan: Plan, architecture: str, splitting: object) -> Iterator[str]:
    """Each goes on from "Earlier releases"."""
    if len(plan.files) > 1:
        yield "take no split file, so for those leave out --max-shard-size"
    if (own := OWN_SPLITTING.get(architecture, splitting)) != splitting:
        yield f"split the text of every {architecture} model as {own}, not as {splitting}, so some words get other ids"


def _caveats(architecture: str, tokenizer: Tokenizer) -> Iterator[str]:
    if architecture in WIDER_WINDOWS:
        yield Coded(
            "ollama-window-wider",
            f"Before {RUNS_LLAMA_SERVER}, Ollama's sliding window is one token wider. Shorter texts are exact.",
        )
    if (mark := OWN_TEMPLATES.get(architecture)) and tokenizer.chat_template:
        finding = f"Ollama writes the chats of every {architecture} model with a template of its own"
        if mark not in tokenizer.chat_template:
            raise UnsupportedError(f"{finding}, whose turns start with {mark}, unlike this one's. Use --for llama.cpp.")
        yield Coded("ollama-own-template", f"{finding}, so any change that this model has made to it is lost.")


def _licences(model: DecoderModel) -> list[str]:
    """The texts. Without any, what the model's card or a label calls the licence."""
    card = card_of(model, [])  # The file's own keys have had its warning.
    names = (card.labels.get("license", card.licence), card.licence_name, card.licence_link)
    return licence_texts(model) or ["\n".join(filter(None, names))]


def _stops(model: DecoderModel, tokenizer: Tokenizer, turns: Turns | None) -> list[str]:
    """The added tokens that end a text or a reply, and the model's stop strings. Other tokens may lie inside words."""
    added = {id: tokenizer.spellings[id] or "" for id in tokenizer.added_ids}
    closing = turns.closing.lstrip() if turns else ""
    tokens = [text for id, text in added.items() if id in model.generation.stop_ids or closing.startswith(text)]
    stated = model.generation.settings.get("stop_strings") or []
    strings = [each for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, str)]
    if lost := [repr(each) for each in strings if not can_hold(each)]:
        raise UnsupportedError(
            f"A Modelfile cannot hold the stop string {listing(lost)}. Take it out of generation_config.json."
        )
    return [stop for stop in dict.fromkeys([*filter(can_hold, tokens), *strings]) if stop]


def _parameters(model: DecoderModel) -> dict[str, float]:
    """Ollama has defaults of its own. Its penalty of 1.1 would change even the likeliest tokens."""
    settings = {"repetition_penalty": 1, **model.generation.settings}
    if settings.get("do_sample") is False:
        settings["temperature"] = 0
    return {name: settings[setting] for setting, name in _PARAMETERS.items() if setting in settings}


def _usage(modelfile: str, stem: str) -> list[str]:
    name = re.sub(r"[^a-z0-9_.-]+", "-", stem.lower())[:_MOST_NAME_CHARACTERS].strip("-._") or "model"
    return [shlex.join(["ollama", "create", name, "--file", modelfile]), f"ollama run {name}"]

"""Conversations as text, by a tokenizer's chat template."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from .tokenizer import Tokenizer

RENDER_SECONDS = 20


def render_chats(tokenizer: Tokenizer, chats: Sequence[Mapping[str, Any]], advice: str) -> list[str]:
    """Each chat is the template's variables, such as `messages`. `advice` ends the error if the template fails."""
    answer = _ask_sandbox(tokenizer, tokenizer.chat_template, chats, may_refuse=False)
    if "error" in answer:
        raise InputError(f"The model's chat template failed: {answer['error']}. {advice}")
    return [str(text) for text in answer["texts"]]


def try_chats(tokenizer: Tokenizer, template: str, chats: Sequence[Mapping[str, Any]]) -> list[str | None]:
    """As `render_chats`, but with None for each chat that `template` fails for."""
    return list(_ask_sandbox(tokenizer, template, chats, may_refuse=True).get("texts", [None] * len(chats)))


def for_chats(tokenizer: Tokenizer, may_add_bos: bool) -> Tokenizer:
    """The tokenizer for an engine that encodes a chat as it does plain text.

    It adds a start token only if it may and the chat template writes one, and no end token.
    """
    if not tokenizer.chat_template or not (tokenizer.adds_bos or tokenizer.appended_ids):
        return tokenizer
    chat = {"messages": [{"role": "user", "content": "Hello"}], "add_generation_prompt": True}
    (text,) = try_chats(tokenizer, tokenizer.chat_template, [chat])
    if text is None:
        return tokenizer
    adds_bos = may_add_bos and tokenizer.adds_bos and text.startswith(tokenizer.role_tokens["bos_token"] or "")
    return tokenizer.with_settings(adds_bos=adds_bos, adds_eos=False)


def _ask_sandbox(
    tokenizer: Tokenizer, template: str | None, chats: Sequence[Mapping[str, Any]], may_refuse: bool
) -> Mapping[str, Any]:
    variables = [{"tools": None, "documents": None, **chat, **tokenizer.role_tokens} for chat in chats]
    request = json.dumps({"template": template, "chats": variables, "may_refuse": may_refuse})
    command = [sys.executable, str(Path(__file__).with_name("template_sandbox.py"))]
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=RENDER_SECONDS)
        return {"error": done.stderr.strip().rpartition("\n")[2]} if done.returncode else json.loads(done.stdout)
    except subprocess.TimeoutExpired:
        return {"error": f"it ran for more than {RENDER_SECONDS} seconds"}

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
    variables = [{"tools": None, "documents": None, **chat, **tokenizer.role_tokens} for chat in chats]
    request = json.dumps({"template": tokenizer.chat_template, "chats": variables})
    command = [sys.executable, str(Path(__file__).with_name("template_sandbox.py"))]
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=RENDER_SECONDS)
        answer = {"error": done.stderr.strip().rpartition("\n")[2]} if done.returncode else json.loads(done.stdout)
    except subprocess.TimeoutExpired:
        answer = {"error": f"it ran for more than {RENDER_SECONDS} seconds"}
    if "error" in answer:
        raise InputError(f"The model's chat template failed: {answer['error']}. {advice}")
    return [str(text) for text in answer["texts"]]

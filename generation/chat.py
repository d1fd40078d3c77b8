"""A conversation in the model's own chat template."""

from __future__ import annotations

from collections.abc import Callable

from ..canonical.tokenizer import Tokenizer
from ..canonical.tokenizer.chat import render_chats
from ..common.errors import InputError
from .generate import Completion, Runner
from .sampling import Sampler

Messages = list[dict[str, str]]


class Chat:
    def __init__(self, runner: Runner, system: str | None = None) -> None:
        tokenizer = runner.tokenizer()
        if tokenizer is None or not tokenizer.chat_template:
            raise InputError(
                "This model has no chat template. Leave out --chat, and give --prompt the text to continue."
            )
        self._runner, self._tokenizer = runner, tokenizer
        self.messages: Messages = [{"role": "system", "content": system}] if system is not None else []

    def reply(self, text: str, sampler: Sampler, max_tokens: int, write: Callable[[str], None]) -> Completion:
        self.messages.append({"role": "user", "content": text})
        ids = self._runner.encode(render(self._tokenizer, self.messages), False)
        completion = self._runner.complete(ids, sampler, max_tokens, write)
        # A sentencepiece model starts its reply with a space, which the template puts back itself.
        self.messages.append({"role": "assistant", "content": completion.text.removeprefix(" ")})
        return completion


def render(tokenizer: Tokenizer, messages: Messages) -> str:
    """The prompt that asks for the assistant's next message."""
    chat = {"messages": messages, "add_generation_prompt": True}
    return render_chats(tokenizer, [chat], "Use --prompt without --chat.")[0]

"""`weightcast run`: stream a completion or a chat, or score a text."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..common.errors import InputError
from ..generation.chat import Chat
from ..generation.generate import Completion, Runner
from ..generation.runners import open_runner
from ..generation.sampling import Sampler
from ..runtime_formats.text import read_in_parts
from .flags import json_flag, tokenizer_flag
from .printing import plain, print_json, say, show, warn
from .streams import input_lines, write_message, write_result

EXAMPLES = """\b
Examples:
  weightcast run smol.yalm --prompt "The capital of France is"
  weightcast run smol.yalm --chat --prompt "Why is the sky blue?"
  weightcast run smol.yalm --chat --temperature 0.7 --top-p 0.9
  weightcast run smol.yalm --perplexity essay.txt"""


@click.command("run", epilog=EXAMPLES)
@click.argument("model")
@click.option("--prompt", metavar="TEXT", help="The text to continue, or with --chat the one message. Default: stdin.")
@click.option("--chat", is_flag=True, help="Use the model's chat template. Each line of stdin is a message.")
@click.option("--system", metavar="TEXT", help="The system message of a chat.")
@click.option(
    "--perplexity", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Score this text instead."
)
@click.option("--max-tokens", type=click.IntRange(1), default=256, metavar="N", help="For each reply. Default: 256.")
@click.option(
    "--temperature", type=float, metavar="T", help="Default: 0, the likeliest token; 1 with --top-p or --seed."
)
@click.option("--top-p", type=float, metavar="P", help="Sample among the likeliest tokens that hold this probability.")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Make sampling repeatable.")
@tokenizer_flag
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="Default: one for each processor.")
@json_flag
def command(
    model: str,
    prompt: str | None,
    chat: bool,
    system: str | None,
    perplexity: Path | None,
    max_tokens: int,
    temperature: float | None,
    top_p: float | None,
    seed: int | None,
    tokenizer: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Generate text from MODEL.

    A .yalm file runs on the C++ engine and an ONNX folder on ONNX Runtime. Any other export or source runs, slowly,
    on numpy.
    """
    if perplexity and (chat or prompt is not None):
        raise click.UsageError("--perplexity goes with neither --prompt nor --chat.")
    if system is not None and not chat:
        raise click.UsageError("--system needs --chat.")
    if not (perplexity or chat) and prompt is None and sys.stdin.isatty():
        raise click.UsageError("Give --prompt TEXT, --chat or --perplexity FILE.")
    if temperature is None:
        temperature = 0.0 if top_p is None and seed is None else 1.0
    sampler = Sampler(temperature, 1.0 if top_p is None else top_p, seed)
    runner = open_runner(model, tokenizer, threads)
    warn(runner.warnings)
    if perplexity:
        result = _score(runner, perplexity, as_json)
    elif chat:
        result = _converse(Chat(runner, system), prompt, sampler, max_tokens, as_json)
    else:
        ids = runner.encode(_checked("".join(input_lines()) if prompt is None else prompt), True)
        result = _finish(runner.complete(ids, sampler, max_tokens, _discard if as_json else _stream), as_json)
    if as_json:
        print_json({"engine": runner.engine, **result, "warnings": list(runner.warnings)})


def _score(runner: Runner, file: Path, as_json: bool) -> dict[str, Any]:
    text = "".join(read_in_parts(str(file), "--perplexity"))
    score = runner.score(runner.encode(text, True))
    if not as_json:
        show(f"perplexity: {score.perplexity:.4f}")
        windows = f" in {score.windows} windows" if score.windows > 1 else ""
        say(f"{score.tokens:,} tokens{windows}, {score.tokens_per_second:.1f} tokens/s")
    return asdict(score)


def _converse(chat: Chat, prompt: str | None, sampler: Sampler, max_tokens: int, as_json: bool) -> dict[str, Any]:
    """The result is that of the last turn, with all the messages."""
    result = None
    for message in _typed_lines() if prompt is None else [prompt]:
        result = _finish(chat.reply(_checked(message), sampler, max_tokens, _discard if as_json else _stream), as_json)
    if result is None and (as_json or not sys.stdin.isatty()):
        raise InputError("The chat got no message. Give one with --prompt, or a line for each on stdin.")
    return {**(result or {}), "messages": chat.messages}


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        say("Type a message. Ctrl-D ends the chat.")
        write_message("> ")
    for line in input_lines():
        if line.strip():
            yield line.rstrip("\r\n")
        if interactive:
            write_message("> ")


def _checked(prompt: str) -> str:
    """Python hands on the bytes of an argument that it cannot decode as lone surrogates."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is not UTF-8 at character {error.start:,}. Convert it first.") from None
    return prompt


def _stream(text: str) -> None:
    write_result(plain(text))


def _discard(text: str) -> None:
    pass


def _finish(completion: Completion, as_json: bool) -> dict[str, Any]:
    if not as_json:
        show()
        if completion.stop == "context":
            say("Stopped: the context is full.")
        rate = f", {completion.tokens_per_second:.1f} tokens/s" if completion.tokens_per_second else ""
        say(
            f"prompt: {len(completion.prompt_ids):,} tokens, {completion.prompt_tokens_per_second:.1f} tokens/s; "
            f"generated: {len(completion.ids):,} tokens{rate}"
        )
    return asdict(completion)

"""`weightcast compare`."""

from __future__ import annotations

from typing import Any

import click

from ..app.comparing import compare
from .flags import json_flag, max_memory_flag, tokenizer_flag
from .printing import print_json, say, show, warn

EXAMPLES = """\b
Examples:
  weightcast compare ./llama-3.1-8b llama-q4_k_m.gguf
  weightcast compare ./llama-3.1-8b out/int4 --text chats.jsonl --json"""


@click.command("compare", epilog=EXAMPLES)
@click.argument("a")
@click.argument("b")
@click.option(
    "--text", metavar="FILE", help="Score this text, or JSON with `text` or `messages`. Default: a built-in text."
)
@tokenizer_flag
@max_memory_flag
@json_flag
def command(a: str, b: str, as_json: bool, **arguments: Any) -> None:
    """Measure how close B's predictions are to A's: KL divergence, top-1 agreement and perplexity.

    Each is a source or an export, by any tool.
    """
    found = compare(a, b, **arguments)
    warn(found.warnings)
    if as_json:
        print_json(found.to_dict())
        return
    say(f"Compared {b} with {a} on {found.tokens:,} tokens of {found.text or 'the built-in text'}.")
    show(f"KL divergence    {found.kl_divergence:.4g}")
    show(f"top-1 agreement  {found.top1_agreement:.1%}")
    show(f"perplexity       {found.perplexity_a:.5g} to {found.perplexity_b:.5g}")

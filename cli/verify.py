"""`weightcast verify`."""

from __future__ import annotations

from typing import Any

import click

from ..app.verifying import verify
from ..verification.report import FailedVerificationError, VerificationReport
from ..verification.rounding_rules import RULES
from .flags import (
    drop_flag,
    json_flag,
    max_memory_flag,
    quality_flags,
    source_flags,
    strict_flags,
)
from .printing import error_json, print_json, say, show, warn

EXAMPLES = """\b
Examples:
  weightcast verify out/llama
  weightcast verify their-checkpoint/ --source ./llama-3.1-8b
  weightcast verify s3://models/llama --checksums-only"""


@click.command("verify", epilog=EXAMPLES)
@click.argument("out")
@click.option("--source", metavar="SOURCE", help="What OUT was made from. Default: as its manifest says.")
@source_flags
@drop_flag
@click.option(
    "--rounding",
    type=click.Choice(list(RULES)),
    help="The method that chose OUT's codes. Default: as its manifest says; without one, search below 8 bits.",
)
@click.option("--checksums-only", is_flag=True, help="Compare the files with the manifest, and no more.")
@click.option(
    "--reference",
    type=click.Choice(["numpy", "transformers"]),
    default="numpy",
    help="What computes the source's logits. transformers loads the whole model, and needs the extra 'torch'.",
)
@quality_flags
@max_memory_flag
@strict_flags
@json_flag
def command(out: str, as_json: bool, **arguments: Any) -> int:
    """Prove an export: its checksums, structure, values, logits and tokens. Exits 3 if any is wrong.

    The manifest's --lora, --config, --set, --drop and --tokenizer are applied again, unless they are given here.
    """
    try:
        report, failure = verify(out, **arguments), None
    except FailedVerificationError as error:
        report, failure = error.report, error
    warn(report.warnings)
    if as_json:
        problem = error_json("VerificationError", str(failure), failure.exit_code) if failure else {}
        print_json(report.to_dict() | problem, ok=report.ok)
    else:
        _print(report)
    if failure:
        say(f"error: {failure}")
    return failure.exit_code if failure else 0


def _print(report: VerificationReport) -> None:
    if report.compared_with:
        say(f"Compared {report.output} with {report.compared_with}.")
    for name, step in report.steps.items():
        show(f"{name:<11}{step.status.upper() if step.failures else step.status:<13}{step.summary}")
        marked = {"": step.failures, "known limit: ": step.limits, "not checked: ": step.not_checked}
        for mark, lines in marked.items():
            for line in lines:
                show(f"{'':<11}- {mark}{line}".replace("\n", "\\n"))

"""`weightcast apply RECIPE`."""

from __future__ import annotations

from typing import Any

import click

from ..app.recipes import checked_steps
from .export import print_report
from .flags import (
    dry_run_flag,
    job_flags,
)
from .printing import print_json
from .progress import progress_display

EXAMPLE = """\b
A recipe:
  version = 1
  source = "models/llama"
  verify = true

\b
  [[export]]
  target = "trtllm"
  out = "out/llama-tp2"
  tp = 2"""


@click.command("apply", epilog=EXAMPLE)
@click.argument("recipe", metavar="RECIPE.toml")
@dry_run_flag
@click.option("--force", is_flag=True, help="Write every output again, even one that is up to date or damaged.")
@job_flags
def command(recipe: str, as_json: bool, quiet: bool, **arguments: Any) -> None:
    """Make the exports of a recipe file. Those that are up to date are skipped, and outdated ones are replaced."""
    reports = []
    for step in checked_steps(recipe, **arguments):
        with progress_display(quiet) as progress:
            reports.append(step(progress))
        print_report(reports[-1], quiet=quiet or as_json)
    if as_json:
        print_json({"exports": [report.to_dict() for report in reports]})

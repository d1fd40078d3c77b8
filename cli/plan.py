"""`weightcast plan`."""

from __future__ import annotations

from typing import Any

import click

from ..app.deployment.planner import plan
from ..app.deployment.report import Deployment, DeploymentPlan
from .flags import json_flag, source_flags
from .printing import human_bytes, print_json, show, warn

EXAMPLES = """\b
Examples:
  weightcast plan ./llama-3.1-70b --gpus 2xL40S
  weightcast plan Qwen/Qwen3-32B --gpus 1x96GB-blackwell --context 32768 --batch 4"""
_ROW = "{:<2}{:<9}{:>3}{:>4}  {:<14}{:>12}{:>14}{:>14}  {}"


@click.command("plan", epilog=EXAMPLES)
@click.argument("source")
@click.option("--gpus", required=True, metavar="NxCARD", help="Such as 2xL40S, or any card as 2x48GB-ada.")
@click.option("--context", type=int, metavar="N", help="Prompt plus reply. Default: the model's, up to 8192.")
@click.option("--batch", type=int, default=8, metavar="N", help="Sequences that must fit at once. Default: 8.")
@source_flags
@json_flag
def command(source: str, gpus: str, as_json: bool, **arguments: Any) -> None:
    """List the ways to serve a model with TensorRT-LLM on some GPUs, and recommend one. No weights are read."""
    found = plan(source, gpus, **arguments)
    warn(found.warnings)
    if as_json:
        print_json(found.to_dict())
    else:
        _print(found)


def _print(found: DeploymentPlan) -> None:
    show(f"{found.gpus} with {human_bytes(found.gpu_bytes)} each, for {found.batch} x {found.context:,} tokens")
    if found.deployments:
        show()
        show(_ROW.format("", "route", "tp", "pp", "scheme", "weights/GPU", "cache/token", "tokens", "fits"))
        for each in found.deployments:
            show(_row(each, is_recommended=each is found.recommended))
        show("\n~ marks an estimate.")
    for line in found.advice:
        show(line)
    if best := found.recommended:
        show("\nRecommended (*):")
        for line in best.commands:
            show(f"  {line}")
        for caveat in best.caveats:
            show(f"Caveat: {caveat}")


def _row(each: Deployment, is_recommended: bool) -> str:
    figures = {
        "weight_bytes": human_bytes(each.weight_bytes),
        "cache_bytes_per_token": human_bytes(each.cache_bytes_per_token),
        "tokens": f"{each.tokens:,}",
    }
    marked = ("~" * (name in each.estimates) + figure for name, figure in figures.items())
    fits = "yes" if each.fits else "no"
    return _ROW.format("*" * is_recommended, each.route, each.tp, each.pp, each.scheme, *marked, fits)

"""`weightcast inspect`."""

from __future__ import annotations

from typing import Any

import click

from ..app.inspection import Inspection, inspect
from .flags import json_flag, source_flags
from .printing import human_bytes, print_json, show, warn


@click.command("inspect", epilog="\b\nExample:\n  weightcast inspect HuggingFaceTB/SmolLM2-135M-Instruct")
@click.argument("path")
@source_flags
@json_flag
def command(path: str, as_json: bool, **arguments: Any) -> None:
    """Show what a checkpoint is, and which targets can take it or why not. No weights are read."""
    found = inspect(path, **arguments)
    warn(found.warnings)
    if as_json:
        print_json(found.to_dict())
    else:
        _print(found)


def _print(found: Inspection) -> None:
    active = f", {found.active_parameters:,} active" if found.active_parameters != found.parameters else ""
    features = ", ".join([*found.features, *(["tied head"] if found.tied else [])])
    listed = "lists" if found.trtllm_pytorch_backend else "does not list"
    rows = {
        "layout": found.layout,
        "family": found.family or "not recorded",
        "depth": found.depth,
        "class": found.architecture and f"{found.architecture} (TensorRT-LLM's PyTorch backend {listed} it)",
        "parameters": f"{found.parameters:,}{active} ({human_bytes(found.size)}, {', '.join(found.dtypes)})",
        "quantised": found.quantization,
        "split": ", ".join(f"{name} {size}" for name, size in found.split.items()),
        "parts": ", ".join(f"{name} {human_bytes(size)}" for name, size in found.parts.items()),
        "sizes": ", ".join(f"{name.replace('_', ' ')} {size}" for name, size in found.sizes.items() if size),
        "features": features or (found.depth == "modelled" and "none beyond a plain Llama"),
        "tokenizer": found.tokenizer or "none",
        "stop ids": _joined(found.stop_ids) or "none",
    }
    for name, value in rows.items():
        if value:
            show(f"{name:<12}{value}")
    show()
    for target, verdict in found.targets.items():
        facts = "; ".join(f"{name} {_joined(value)}" for name, value in verdict.facts.items())
        show(f"{target:<12}{verdict.verdict:<9}{facts}".rstrip())
        for reason in verdict.reasons:
            show(f"{'':<12}- {reason}")
    show()
    for engine, quants in found.engines.items():
        show(f"--for {engine:<14}{'--quant ' + _joined(quants) if quants else 'refused'}")


def _joined(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

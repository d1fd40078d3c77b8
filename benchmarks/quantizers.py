"""`int4-group` against llm-compressor's GPTQ and AutoRound, on the same grid and the same calibration tokens."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

import weightcast
from weightcast.calibration.sample import builtin_text, read_sample

from .costs import GRANITE
from .harness import Bench, Command, is_installed, timed, warm
from .models import SMOLLM2, llama
from .rounding import calibration_tokens, divergence, exported

ROOT = Path(__file__).parents[1]
PYTHIA = "EleutherAI/pythia-70m"
GROUPS = {PYTHIA: 128, SMOLLM2: 64, GRANITE: 128, "HuggingFaceTB/SmolLM2-360M-Instruct": 64}
"""The size that `int4-group` takes for each model."""
PYTHON = ROOT / ".tools/quantizer-peers/bin/python"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": HF_HUB_CACHE}


def run(bench: Bench) -> None:
    os.environ["XDG_CACHE_HOME"] = str(bench.folder / "cache")
    if bench.quick:
        has_peer = is_installed("llm-compressor", PYTHON.exists())
        return losses(bench, PYTHIA, ["llm-compressor"] if has_peer else [])
    for model in GROUPS:
        losses(bench, model, ["llm-compressor", "AutoRound"] if model == PYTHIA else ["llm-compressor"])
    resources(bench, llama(bench.folder, "llama-2-layers", num_hidden_layers=2))
    resources(bench, bench.model)


def losses(bench: Bench, model: str, tools: list[str]) -> None:
    ours = exported(bench, model, "hf", "int4-group", "gptq")["kl_divergence"]
    bench.report(f"{model}, weightcast", "below llm-compressor", kl_divergence=ours)
    for tool in tools:
        theirs = peer_divergence(bench, tool, model)
        bench.report(f"{model}, {tool}", kl_divergence=theirs, ours_times_this=ours / theirs)


def peer_divergence(bench: Bench, tool: str, model: str) -> float:
    bench.clear()
    timed(peer_command(bench, tool, model, GROUPS[model]), env=os.environ | OFFLINE)
    (config,) = bench.output("hf").rglob("config.json")  # AutoRound writes a folder inside it.
    return divergence(bench, model, config.parent)


def resources(bench: Bench, source: Path) -> None:
    """One run of each whole command, with all cores. Ours gets an empty cache, or it would reuse its calibration."""
    bench.clear()
    warm(source)
    flags = (
        "--quant",
        "int4-group",
        "--for",
        "vllm",
        "--calibrate",
        "builtin",
        "--calibrate-tokens",
        calibration_tokens(bench),
    )
    ours = timed(bench.command("hf", source, *flags), env=os.environ | {"XDG_CACHE_HOME": str(bench.out / "cache")})
    bench.report(f"{source.name}, weightcast", **vars(ours))
    bench.clear()
    theirs = timed(peer_command(bench, "llm-compressor", str(source), 128), env=os.environ | OFFLINE)
    bench.report(f"{source.name}, llm-compressor", **vars(theirs))
    ratios = {name: value / getattr(theirs, name) for name, value in vars(ours).items()}
    bench.report(f"{source.name}, ratio", "0.5x the time, 0.15x the memory", **ratios)


def peer_command(bench: Bench, tool: str, model: str, group: int) -> Command:
    """It also writes the very sequences that `--calibrate builtin` takes, for the tool to read."""
    subprocess.run([ROOT / "scripts/install-environment", "quantizer-peers"], check=True)
    source, sequences = weightcast.load(model), bench.out / "sequences.json"
    sample = read_sample(builtin_text(source.require_tokenizer(model)), source, calibration_tokens(bench))
    sequences.write_text(json.dumps(sample.sequences))
    program = [PYTHON, "-P", Path(__file__).with_name("quantizer_peers.py")]
    return [*program, tool, model, bench.output("hf"), group, sequences]

"""What each quantisation scheme costs a real model, and how closely OpenNMT-py follows transformers."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightcast
from tests.oracles import opennmt
from tests.support.models import reference_logits

from .harness import WEIGHTCAST, Bench, size_of
from .models import SMOLLM2, llama

GPT2 = "openai-community/gpt2"
LICENCE = Path("/usr/share/common-licenses/GPL-3")
"""English prose that Debian and Ubuntu always have."""
EXPORTS = (
    "hf",
    "hf --quant fp8",
    "trtllm",
    "trtllm --quant fp8",
    "trtllm --quant int4-group",
    "yalm",
    "yalm --quant int8",
    "yalm --quant int4 --rounding nearest",
    "yalm --dtype fp8",
)


def run(bench: Bench) -> None:
    if not LICENCE.exists():
        return print(f"This area is left out: it needs the text {LICENCE}.")
    prose = LICENCE.read_text()
    _quantisation(bench, prose[:3000])
    if bench.quick:
        return
    for model in (SMOLLM2, GPT2):
        _opennmt_logits(bench, model, prose)
    further = os.environ.get("WEIGHTCAST_BENCH_TOKENIZERS", "").split(os.pathsep)
    for tokenizer in (SMOLLM2, GPT2, *filter(None, further)):
        _opennmt_text(bench, tokenizer, prose)


def _json(*arguments: object) -> Any:
    return json.loads(subprocess.run([*map(str, arguments), "--json"], capture_output=True, check=True).stdout)


def _reference(model: str, text: str) -> tuple[Any, list[int]]:
    module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return module, AutoTokenizer.from_pretrained(model)(text).input_ids


def _quantisation(bench: Bench, text: str) -> None:
    module, ids = _reference(SMOLLM2, text)
    loss = torch.nn.functional.cross_entropy(torch.tensor(reference_logits(module, ids)[:-1]), torch.tensor(ids[1:]))
    exact = loss.exp().item()
    bench.report("transformers, fp32", perplexity=exact, tokens=len(ids))
    for name in ("yalm --quant int8",) if bench.quick else EXPORTS:
        bench.clear()
        kind, *flags = name.split()
        out = _json(*bench.command(kind, SMOLLM2, *flags))["output"]
        figures = {"size_megabytes": size_of(bench.out) / 1e6}
        figures |= _json(WEIGHTCAST, "verify", out)["steps"]["logits"]["figures"]
        if kind == "yalm":
            (bench.out / "text").write_text(text)
            figures["perplexity"] = _json(WEIGHTCAST, "run", out, "--perplexity", bench.out / "text")["perplexity"]
            figures["change_percent"] = 100 * (figures["perplexity"] / exact - 1)
        bench.report(f"SmolLM2, {name}", **figures)


def _opennmt_logits(bench: Bench, model: str, prose: str) -> None:
    bench.clear()
    module, ids = _reference(model, " ".join(prose[:2000].split()))
    ids = ids[:64]
    weightcast.export(model, bench.out / "m.pt", "opennmt", dtype="fp32")
    ours, theirs = opennmt.logits(bench.out / "m.pt", ids), reference_logits(module, ids)
    figures = {"largest_logit": np.abs(theirs).max(), "largest_difference": np.abs(ours - theirs).max()}
    figures["same_top_token"] = (ours.argmax(axis=1) == theirs.argmax(axis=1)).sum()
    if model == GPT2:
        erf = AutoModelForCausalLM.from_pretrained(model, activation_function="gelu")
        figures["with_erf_gelu"] = np.abs(ours - reference_logits(erf, ids)).max()
    bench.report(f"OpenNMT-py, {model}", **{key: float(value) for key, value in figures.items()})


def _opennmt_text(bench: Bench, tokenizer: str, prose: str) -> None:
    """How many paragraphs, and runs of five lines of Python, get the ids that the tokenizer itself gives."""
    lines = Path(argparse.__file__).read_text().splitlines()[300:1300]
    samples = {
        "prose": [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", prose)][:100],
        "code": ["\n".join(lines[start : start + 5]) for start in range(0, len(lines), 5)],
    }
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 1 << 18}
    model = weightcast.load(llama(bench.folder, "llama-any-tokenizer", **sizes), tokenizer=tokenizer)
    bench.clear()
    weightcast.export(model, bench.out / "m.pt", "opennmt")
    here = os.getcwd()
    os.chdir(bench.out)  # The config names its neighbours.
    try:
        text = opennmt.Text("m.yaml")
    finally:
        os.chdir(here)
    figures = {}
    for kind, texts in samples.items():
        same = sum(text.encode(each) == model.tokenizer.encode(each) for each in texts)
        figures |= {f"same_{kind}": same, f"of_{kind}": len(texts)}
    bench.report(f"OpenNMT-py's ids, {Path(tokenizer).name}", **figures)

"""Run the benchmarks and print their figures."""

from __future__ import annotations

import argparse
import compileall
import importlib
import json
import os
import pkgutil
import shutil
import tempfile
from pathlib import Path

import weightcast

from .harness import Bench

AREAS = (
    *("export", "tmpfs", "vocabulary", "mixtures", "threads", "scale", "limits", "plan"),
    *("by_name", "layouts", "trainers", "trtllm", "gguf", "whole", "onnx", "lora", "api"),
    *("verify", "digests", "pipelines", "registry"),
    *("quantize", "calibration", "calibration_memory"),
    *("costs", "rounding", "quantizers", "gguf_mixes", "loss_by_size"),
    *("engine", "engine_experts", "engine_depth", "accuracy"),
)

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of {', '.join(AREAS)}; default: all")
parser.add_argument("--quick", action="store_true", help="only the main rows of each area, on small inputs")
parser.add_argument("--runs", type=int, help="runs of each command (default: 3, or 1 with --quick)")
parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
parser.add_argument(
    "--charts", type=Path, metavar="FOLDER", help="draw `export` and `loss_by_size` into SVG files here"
)
parser.add_argument(
    "--folder",
    type=Path,
    default=os.environ.get("WEIGHTCAST_BENCH_DIR", Path(tempfile.gettempdir()) / "bench"),
    help="for models and outputs; it must be on a disk, not in memory (default: %(default)s)",
)
arguments = parser.parse_args()
if unknown := set(arguments.areas) - set(AREAS):
    parser.error(f"no such area: {', '.join(unknown)}")

# pip compiles what it installs, but not an editable install, which would be compiled again by every command.
for module in pkgutil.iter_modules(weightcast.__path__):
    if module.ispkg:
        compileall.compile_dir(Path(weightcast.__path__[0], module.name), quiet=1)

bench = Bench(arguments.folder.resolve(), arguments.runs or (1 if arguments.quick else 3), quick=arguments.quick)
areas = arguments.areas or AREAS
try:
    for area in areas:
        print(f"\n{area}", flush=True)
        bench.clear()
        importlib.import_module(f".{area}", __package__).run(bench)
finally:
    shutil.rmtree(bench.out, ignore_errors=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(bench.results, indent=2))
if arguments.charts:
    from .chart import draw

    draw(bench.results, areas, arguments.charts)

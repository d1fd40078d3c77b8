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

QUICK_AREAS = ("export", "tmpfs", "vocabulary", "mixtures", "threads")
AREAS = (
    *QUICK_AREAS,
    *(
        "by_name",
        "layouts",
        "trainers",
        "trtllm",
        "gguf",
        "gguf_mixes",
        "onnx",
        "lora",
        "quantize",
        "calibration",
        "calibration_memory",
    ),
    *("scale", "limits", "verify", "digests", "plan", "pipelines", "registry"),
    *("engine", "engine_experts", "engine_depth", "accuracy", "costs", "rounding", "quantizers"),
)

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of {', '.join(AREAS)}; default: all")
parser.add_argument("--quick", action="store_true", help=f"the main rows of {', '.join(QUICK_AREAS)}, in five minutes")
parser.add_argument("--runs", type=int, help="runs of each command (default: 3, or 1 with --quick)")
parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the figures of `export` into this SVG or PNG file")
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
try:
    for area in arguments.areas or (QUICK_AREAS if arguments.quick else AREAS):
        print(f"\n{area}", flush=True)
        bench.clear()
        importlib.import_module(f".{area}", __package__).run(bench)
finally:
    shutil.rmtree(bench.out, ignore_errors=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(bench.results, indent=2))
if arguments.chart:
    from .chart import draw

    draw(bench.results, arguments.chart)

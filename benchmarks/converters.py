"""Other projects' converters on the 1.17B model, cast to fp16, by the same method as our exports."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from .harness import Bench
from .models import llama


def run(bench: Bench) -> None:
    source = llama(bench.folder)
    ctranslate2 = Path(sys.executable).with_name("ct2-transformers-converter")
    flags = ["--model", source, "--output_dir", bench.out / "model", "--quantization", "float16", "--low_cpu_mem_usage"]
    bench.against_cp("CTranslate2's converter", [ctranslate2, *flags], source)

    # No package carries this script.
    if script := os.environ.get("CONVERT_HF_TO_GGUF"):
        flags = [source, "--outfile", bench.out / "model.gguf", "--outtype", "f16"]
        bench.against_cp("llama.cpp's converter", [sys.executable, script, *flags], source)
    else:
        print("llama.cpp's converter: not run. Set CONVERT_HF_TO_GGUF to the path of its convert_hf_to_gguf.py.")

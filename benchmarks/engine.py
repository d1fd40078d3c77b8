"""The C++ engine on the 1.17B model, in turns with a plain read of memory, numpy's sgemm and llama.cpp.

llama.cpp's programs are looked for in .tools/llama.cpp/bin and on the PATH:
    micromamba create -p .tools/llama.cpp -c conda-forge 'llama.cpp=*=cpu*'
"""

from __future__ import annotations

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors import safe_open

import weightcast
from weightcast.engines.native import NativeSession, available_kernels
from weightcast.jobs.threads import usable_cores

from .harness import Bench
from .models import LLAMA_1B, cached, llama, llama_shapes

PROMPT, STEPS = 128, 32
THREADS = usable_cores()
FORMATS = {"fp16": {"dtype": "fp16"}, "fp8": {"dtype": "fp8"}, "int8": {"quant": "int8"}}
RIVALS = {"fp16": "F16", "int8": "Q8_0"}
READ_TARGETS = {"fp16": "0.90 of read", "fp8": "0.75 of read", "int8": "1.3x llama.cpp"}
PROMPT_FLOPS = 2 * sum(math.prod(shape) for name, shape in llama_shapes(LLAMA_1B).items() if "_proj" in name)
"""For each token. Attention and the head are left out, which understates the engine's rate."""

_SGEMM = """
import timeit, numpy
a = numpy.random.default_rng(0).random((2048, 2048), numpy.float32)
print(2 * 2048**3 / sorted(timeit.repeat(lambda: a @ a, number=1, repeat=7))[3])
"""
_GGUF_NAMES = {
    "embed": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "layers": "blk",
    "attn.o": "attn_output",
    "attn.": "attn_",
    "mlp.": "ffn_",
    "mlp_": "ffn_",
}


def run(bench: Bench) -> None:
    source, programs = llama(bench.folder), _llama_cpp()
    files = {name: bench.out / f"{name}.yalm" for name in FORMATS}
    for name, options in FORMATS.items():
        weightcast.export(source, files[name], "yalm", **options)
    sessions = {name: NativeSession(file, THREADS) for name, file in files.items()}
    rivals = programs and cached(bench.folder / "llama-1.17b-gguf", lambda path: _write_ggufs(source, path, programs))
    memory = np.ones(files["fp16"].stat().st_size // 4, np.uint32)
    os.sync()

    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(bench.runs):
        samples["sgemm"].append(_sgemm_flops())
        for name, session in sessions.items():
            samples["read"].append(_read_rate(memory))
            for phase, rate in _engine_rates(session).items():
                samples[f"{name} {phase}"].append(rate)
            if programs and rivals and name in RIVALS:
                for phase, rate in _llama_bench(programs, rivals / f"{RIVALS[name]}.gguf").items():
                    samples[f"{name} {phase} rival"].append(rate)
    bench.report(f"{THREADS} threads, {available_kernels()[0]}" + ("" if programs else "; llama.cpp is not installed"))
    _report(bench, {key: statistics.median(values) for key, values in samples.items()}, files)
    bench.clear()


def _report(bench: Bench, rates: dict[str, float], files: dict[str, Path]) -> None:
    bench.report("plain read of memory", gigabytes_per_second=rates["read"] / 1e9)
    bench.report("numpy's sgemm", gigaflops=rates["sgemm"] / 1e9)
    for name, file in files.items():
        for phase, target, key, cost in (
            ("decoding", READ_TARGETS[name], "read", _bytes_per_token(file)),
            ("prompt", "1.5x llama.cpp, 0.70 of sgemm" if name in RIVALS else "", "sgemm", PROMPT_FLOPS),
        ):
            rate = rates[f"{name} {phase}"]
            figures = {"tokens_per_second": rate, f"of_{key}": rate * cost / rates[key]}
            # conda-forge's build decodes F16 far below memory speed, so a ratio to that would flatter the engine.
            if (rival := rates.get(f"{name} {phase} rival")) and (name, phase) != ("fp16", "decoding"):
                figures |= {"llama_cpp": rival, "times_llama_cpp": rate / rival}
            bench.report(f"{name} {phase}", target, **figures)


def _bytes_per_token(file: Path) -> int:
    """Every tensor but the embedding, of which a token reads one row."""
    with safe_open(file, "numpy") as tensors:
        names = [name for name in tensors.offset_keys() if not name.startswith(("model.embed.", "tokenizer."))]
        parts = [tensors.get_slice(name) for name in names]
        return sum(math.prod(part.get_shape()) * {"F32": 4, "F16": 2}.get(part.get_dtype(), 1) for part in parts)


def _read_rate(memory: np.ndarray) -> float:
    """Bytes a second. numpy's maximum is a vector loop without the GIL, over memory in huge pages."""
    with ThreadPoolExecutor(THREADS) as pool:
        start = time.perf_counter()
        list(pool.map(lambda part: [part.max() for _ in range(4)], np.array_split(memory, THREADS)))
        return 4 * memory.nbytes / (time.perf_counter() - start)


def _sgemm_flops() -> float:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(THREADS))
    return float(subprocess.check_output([sys.executable, "-c", _SGEMM], env=os.environ | threads))


def _engine_rates(session: NativeSession) -> dict[str, float]:
    """As llama-bench measures: after a warm-up, each from an empty cache, without sampling."""
    ids = np.random.default_rng(0).integers(session.vocab_size, size=PROMPT).tolist()
    rates = {}
    for phase, batches in (("prompt", [ids]), ("decoding", [[id] for id in ids[:STEPS]])):
        session.feed(ids[:1])
        session.reset()
        start = time.perf_counter()
        for batch in batches:
            session.feed(batch)
        rates[phase] = sum(map(len, batches)) / (time.perf_counter() - start)
    return rates


def _llama_cpp() -> Path | None:
    local = Path(__file__).parents[1] / ".tools/llama.cpp/bin"
    found = shutil.which("llama-bench", path=local) or shutil.which("llama-bench")
    return Path(found).parent if found else None


def _llama_bench(programs: Path, model: Path) -> dict[str, float]:
    flags = ["-m", model, "-t", THREADS, "-p", PROMPT, "-n", STEPS, "-r", 1, "-o", "json"]
    output = subprocess.run([programs / "llama-bench", *map(str, flags)], capture_output=True, check=True).stdout
    return {"prompt" if test["n_prompt"] else "decoding": test["avg_ts"] for test in json.loads(output)}


def _write_ggufs(source: Path, folder: Path, programs: Path) -> None:
    """The same weights for llama.cpp. Only speed is compared, so they need no tokenizer and no rope reordering."""
    import gguf

    writer = gguf.GGUFWriter(folder / "F16.gguf", "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(LLAMA_1B["vocab_size"])
    writer.add_context_length(LLAMA_1B["max_position_embeddings"])
    writer.add_embedding_length(LLAMA_1B["hidden_size"])
    writer.add_feed_forward_length(LLAMA_1B["intermediate_size"])
    writer.add_block_count(LLAMA_1B["num_hidden_layers"])
    writer.add_head_count(LLAMA_1B["num_attention_heads"])
    writer.add_head_count_kv(LLAMA_1B["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(LLAMA_1B["rms_norm_eps"])
    for name, tensor in weightcast.load(source).tensors.items():
        for ours, theirs in _GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, tensor.numpy(np.dtype(np.float16 if len(tensor.shape) > 1 else np.float32)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    command = [programs / "llama-quantize", folder / "F16.gguf", folder / "Q8_0.gguf", "Q8_0"]
    subprocess.run(command, capture_output=True, check=True)

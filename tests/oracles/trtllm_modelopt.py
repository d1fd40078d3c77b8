"""Checkpoints from NVIDIA's ModelOpt, the other writer of TensorRT-LLM's format. Trust its tensors, not its config.

ModelOpt needs transformers 4, so it has a virtualenv of its own. There this file runs as a script, once for all jobs.
"""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

PYTHON = Path(__file__).parents[2] / ".venv-modelopt" / "bin" / "python"
WRITER = "modelopt.torch.export.trtllm.model_config_export"
EVEN = {"num_hidden_layers": 4}
"""ModelOpt refuses uneven stages."""
TILED = {
    "vocab_size": 384,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "head_dim": 64,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
}
"""Sizes that suit groups of 128 at tp 2. For AWQ, ModelOpt would grow any other vocabulary to a multiple of 64."""


class Job(NamedTuple):
    case: str
    decoder: str
    tp: int = 1
    pp: int = 1
    config: dict | None = None
    recipe: str | None = None

    def source(self):
        from support.models import tiny

        return tiny(self.case, dtype="float16", **(self.config or {}))


JOBS = {
    "llama": Job("llama", "llama"),
    "llama-tp2": Job("llama", "llama", 2),
    "llama-tp4": Job("llama", "llama", 4),
    "llama-pp2": Job("llama", "llama", 1, 2, EVEN),
    "llama-tied-tp2-pp2": Job("llama-tied", "llama", 2, 2, EVEN),
    "llama-biases-tp4": Job("llama-biases", "llama", 4),
    "llama-wide-heads-tp2": Job("llama-wide-heads", "llama", 2),
    "mistral-tp2": Job("mistral", "llama", 2),
    "mixtral-tp2": Job("mixtral", "llama", 2),
    "qwen2-tp4": Job("qwen2", "qwen", 4),
    "qwen3-tp2": Job("qwen3", "qwen", 2),
    "gpt2-tp2": Job("gpt2", "gpt", 2),
    "gpt2-pp3": Job("gpt2", "gpt", 1, 3),
    "phi-tp2": Job("phi", "gpt", 2, config={"vocab_size": 332}),
    "phi-tp2-unpadded-bias": Job("phi", "gpt", 2),
    "phi3": Job("phi3", "phi3"),
    "phi3-tp2": Job("phi3", "phi3", 2),
    "phi3-tp4": Job("phi3", "phi3", 4),
    "gemma-tp2": Job("gemma", "gemma", 2),
    "llama-fp8-tp2": Job("llama", "llama", 2, config=TILED, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "llama-int4-tp2": Job("llama", "llama", 2, config=TILED, recipe="INT4_BLOCKWISE_WEIGHT_ONLY_CFG"),
}


def modelopt_export(name):
    """The folder that ModelOpt wrote for one of `JOBS`, in fp16. It is shared: copy it before changing it."""
    from support.tools import made_once

    return made_once("trtllm-modelopt", _export_all) / name


def _export_all(root):
    work = [(str(job.source().path), str(root / name), job) for name, job in JOBS.items()]
    # -I keeps this folder, whose files are named like packages, off the script's path.
    done = subprocess.run([PYTHON, "-I", __file__], input=json.dumps(work), text=True, capture_output=True, cwd=root)
    assert done.returncode == 0, done.stderr[-4000:]


def _export(source, out, job):
    from unittest import mock

    import torch
    from modelopt.torch import export, quantization
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16, output_loading_info=True)
    assert not report["missing_keys"], report
    if job.recipe:
        quantization.quantize(model, getattr(quantization, job.recipe), lambda model: model(torch.arange(8)[None]))
    # Phi-3's config cannot be written without tensorrt_llm, but its tensors can.
    stub = {"mapping": {"world_size": 1}, "quantization": {}, "decoder": "phi3"}
    no_config = mock.patch(
        f"{WRITER}.convert_to_tensorrt_llm_config", lambda config, *_, **__: stub | {"rank": config.rank}
    )
    with no_config if job.decoder == "phi3" else nullcontext():
        export.export_tensorrt_llm_checkpoint(
            model,
            job.decoder,
            torch.float16,
            export_dir=out,
            inference_tensor_parallel=job.tp,
            inference_pipeline_parallel=job.pp,
        )


if __name__ == "__main__":
    for source, out, job in json.load(sys.stdin):
        _export(source, out, Job(*job))

"""The per-rank checkpoint that `trtllm-build` takes, up to TensorRT-LLM 1.2.1."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from typing import Any

from ...canonical.config import Config
from ...canonical.model import Model
from ...runtime_formats.plan import Plan, small_files
from ...runtime_formats.safetensors import safetensors_file
from ...runtime_formats.text import json_bytes
from ...tensors.dtypes import name_of
from ..base import Exporter
from ..companions import companion_files
from .architectures import FEATURES, FIXED_EPSILON
from .choices import Choices, choose, valid_tp
from .config import checkpoint_config
from .options import TrtllmOptions
from .quantization import Quantization
from .tensors import Sharder

_ROUTES = (
    "trtllm-build takes this checkpoint up to TensorRT-LLM 1.2.1. "
    "Release 1.3 has no trtllm-build, and serves what `weightcast export hf` writes."
)
_BATCH_TOKENS = 8192
"""trtllm-build's default for the tokens of one step, which a prompt must fit."""
_NO_TOKENIZER = "The source has no tokenizer, so none lies beside the ranks. Give one with --tokenizer PATH."


def _check(model: Model, options: TrtllmOptions) -> Iterator[str]:
    choices, config = choose(model, options), model.config
    layer = config.layers[0]
    if layer.mlp.activation == "gelu-erf":
        yield "TensorRT-LLM has only the tanh form of GELU, which differs from this model's by up to 0.0005."
    if (norm := layer.attention.qk_norm) and not math.isclose(norm.eps, FIXED_EPSILON):
        yield f"TensorRT-LLM's q and k norms use an epsilon of {FIXED_EPSILON:g}, not this model's {norm.eps:g}."
    if min(windows := _windows(config)) < config.context:
        yield (
            f"A TensorRT-LLM checkpoint cannot hold a sliding window, so it is exact only up to {min(windows)} tokens. "
            f"For more, run the engine with --max_attention_window_size {' '.join(map(str, windows))}."
        )
    yield from choices.quantization.caveats()


def _windows(config: Config) -> list[int]:
    """The shortest list of window sizes that, repeated, gives every layer's: the form that the runtime takes."""
    sizes = [min(layer.attention.window or config.context, config.context) for layer in config.layers]
    return next(sizes[:n] for n in range(1, len(sizes) + 1) if sizes[n:] == sizes[:-n])


def _plan(model: Model, options: TrtllmOptions, name: str) -> Plan:
    choices = choose(model, options)
    model, mapping = choices.architecture.adapt(model), choices.mapping
    config, sharder = checkpoint_config(model.config, choices), Sharder(model, choices)
    ranks = [
        safetensors_file(f"rank{stage * mapping.tp + rank}.safetensors", tensors, lockstep=f"stage {stage}")
        for stage, layers in enumerate(mapping.stages(len(model.config.layers)))
        for rank, tensors in enumerate(sharder.stage(layers))
    ]
    return Plan(
        [*small_files({"config.json": json_bytes(config)}), *ranks, *small_files(companion_files(model))],
        usage=lambda path: _usage(path, config["max_position_embeddings"]),
        notes=[_ROUTES, *choices.quantization.notes(), *([] if model.tokenizer else [_NO_TOKENIZER])],
        chosen=_chosen(model.config, choices),
    )


def builder_settings(context: int, length: int | None = None, batch: int | None = None) -> dict[str, object]:
    """Flags for trtllm-build. Its own defaults reserve memory for 2048 requests, yet stop prompts at 1024 tokens."""
    length = length or min(context, _BATCH_TOKENS)
    return {
        "--gemm_plugin": "auto",
        "--max_batch_size": batch or 8,
        "--max_seq_len": length,
        "--max_input_len": length,
        **({"--max_num_tokens": length} if length > _BATCH_TOKENS else {}),
    }


def _usage(path: str, context: int) -> list[str]:
    flags = {"--checkpoint_dir": path, "--output_dir": path.rstrip("/") + "-engine"} | builder_settings(context)
    return [shlex.join(["trtllm-build", *(str(word) for pair in flags.items() for word in pair)])]


def _chosen(config: Config, choices: Choices) -> dict[str, object]:
    mapping = choices.mapping
    experts = {"moe_tp": mapping.moe_tp, "moe_ep": mapping.moe_ep} if config.layers[0].experts else {}
    axis = None if mapping.embedding_axis is None else ("vocab", "hidden")[mapping.embedding_axis]
    return {"dtype": name_of(choices.dtype), "parallel_embedding": axis, **experts}


def _facts(model: Model) -> dict[str, Any]:
    return {"tp": valid_tp(model.config, Quantization())}


EXPORTER = Exporter(
    name="trtllm",
    summary="A TensorRT-LLM checkpoint for trtllm-build (up to release 1.2.1; for 1.3 use hf).",
    options=TrtllmOptions,
    features=FEATURES,
    check=_check,
    plan=_plan,
    examples=(
        "weightcast export trtllm HuggingFaceTB/SmolLM2-135M-Instruct ckpt/ --tp 3 --pp 2",
        "weightcast export trtllm Mixtral-8x7B/ ckpt/ --tp 4 --moe-ep 4",
        "weightcast export trtllm Llama-3.1-8B/ ckpt/ --quant fp8 --kv-cache fp8",
    ),
    facts=_facts,
)

"""The per-rank checkpoint that `trtllm-build` takes, up to TensorRT-LLM 1.2.1."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...canonical.config import Config
from ...canonical.model import Check, DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.mlp import Mlp
from ...common.coded import Coded
from ...runtime_formats.plan import Plan, small_files
from ...runtime_formats.quantized import without_losses
from ...runtime_formats.safetensors import safetensors_file
from ...runtime_formats.text import json_bytes
from ...tensors.dtypes import F32, name_of
from ..base import Exporter
from ..companions import companion_files
from ..schemes import UNCALIBRATED_CACHE, kv_scales
from ..server_options import SERVER_FILE, windows
from ..travel.needed import has_tokenizer
from . import kept
from .architectures import FEATURES
from .choices import Choices, choose, settled, valid_tp
from .config import checkpoint_config
from .objections import FIXED_EPSILON
from .options import TrtllmOptions
from .quantization import RankQuantization
from .serving import build_commands, plugin_faults, refuse_latent_attention, server_files
from .tensors import Sharder

_ROUTES = (
    "trtllm-build takes this checkpoint up to TensorRT-LLM 1.2.1. "
    "Release 1.3 has no trtllm-build, and serves what `weightcast export hf` writes."
)
_BUILD = "`weightcast build` also puts the tokenizer beside the engine, and prints the trtllm-serve line."
_FP32 = "This checkpoint is fp32, as its source is. With --dtype fp16 or bf16 the engine is half the size and faster."
_NO_TOKENIZER = "The source has no tokenizer, so none lies beside the ranks. Give one with --tokenizer PATH."


def _prepare(model: DecoderModel, options: TrtllmOptions) -> DecoderModel:
    refuse_latent_attention(model.config)
    if settled(model, options).quant != "keep":
        return model
    checks: tuple[Check, ...] = (*model.checks, partial(kept.refuse_experts_zero_points, model))
    return replace(model, checks=checks, warnings=without_losses(model.warnings))


def _check(model: DecoderModel, options: TrtllmOptions) -> Iterator[str]:
    options = settled(model, options)
    choices, config = choose(model, options), model.config
    if any(mlp.activation == "gelu-erf" for mlp in config.find_all(Mlp)):
        message = "TensorRT-LLM has only the tanh form of GELU, which differs from this model's by up to 0.0005."
        yield Coded("tanh-gelu", message)
    norm = config.first(Attention).qk_norm
    if norm and norm.kind == "rms" and not math.isclose(norm.eps, FIXED_EPSILON):
        message = f"TensorRT-LLM's q and k norms use an epsilon of {FIXED_EPSILON:g}, not this model's {norm.eps:g}."
        yield Coded("trtllm-norm-epsilon", message)
    if sizes := windows(config):
        yield Coded(
            "trtllm-sliding-window",
            f"The engine gets its sliding window from {SERVER_FILE}, which the printed trtllm-serve line passes. "
            f"Run in any other way, it is exact only up to {min(sizes)} tokens.",
        )
    if options.kv_cache and not kv_scales(model):
        yield UNCALIBRATED_CACHE
    if options.quant == "keep":
        yield from kept.caveats(choices.adapt(model), choices.quantization)


def _plan(model: DecoderModel, options: TrtllmOptions, name: str) -> Plan:
    choices = choose(model, settled(model, options))
    model, mapping = choices.adapt(model), choices.mapping
    config, sharder = checkpoint_config(model.config, choices), Sharder(model, choices)
    ranks = [
        safetensors_file(f"rank{stage * mapping.tp + rank}.safetensors", tensors, lockstep=f"stage {stage}")
        for stage, layers in enumerate(mapping.stages(len(model.config.layers)))
        for rank, tensors in enumerate(sharder.stage(layers))
    ]
    companions = companion_files(model) | server_files(model.config)
    context, has_windows = config["max_position_embeddings"], SERVER_FILE in companions
    return Plan(
        [*small_files({"config.json": json_bytes(config)}), *ranks, *small_files(companions)],
        usage=lambda path: build_commands(path, context, has_windows, has_tokenizer(model)),
        warnings=list(plugin_faults(model.config)),
        notes=list(_notes(model, options, choices)),
        chosen=_chosen(model.config, choices),
    )


def _notes(model: DecoderModel, options: TrtllmOptions, choices: Choices) -> Iterator[str]:
    yield _ROUTES
    if choices.dtype == F32 and not options.dtype:
        yield _FP32
    yield from choices.quantization.notes()
    if not has_tokenizer(model):
        yield _NO_TOKENIZER
    elif not windows(model.config):
        yield _BUILD


def _chosen(config: Config, choices: Choices) -> dict[str, object]:
    mapping = choices.mapping
    experts = {"moe_tp": mapping.moe_tp, "moe_ep": mapping.moe_ep} if config.layers[-1].experts else {}
    axis = None if mapping.embedding_axis is None else ("vocab", "hidden")[mapping.embedding_axis]
    is_kept = {"quant": "keep"} if choices.quantization.is_kept else {}
    return {"dtype": name_of(choices.dtype), "parallel_embedding": axis, **experts, **is_kept}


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
    facts=lambda model: {"tp": valid_tp(model.config, RankQuantization())},
    prepare=_prepare,
)

"""One ONNX decoder with a key/value cache, in a folder that onnxruntime and onnxruntime-genai run as it is."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from ...canonical.model import DecoderModel, Model
from ...canonical.parts.attention import Attention
from ...canonical.parts.latent_attention import LatentAttention
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ...runtime_formats.onnx import onnx_files
from ...runtime_formats.plan import Plan, small_files
from ...runtime_formats.text import json_bytes
from ...tensors.dtypes import BF16, F16, F32, DType, name_of
from ..base import Exporter, MissingFeatureError, Options, option
from ..companions import companion_files
from ..hf.respelled import config_file, fit
from ..travel.needed import has_tokenizer
from .decoder import FEATURES, decoder_graph
from .genai import genai_config, sampling_warnings
from .positions import cached_context, ropes, usable_context

LONGEST_CONTEXT = 1 << 22
"""Rope's tables have a row for each position, and take gigabytes beyond this."""


@dataclass(frozen=True)
class OnnxOptions(Options):
    dtype: str | None = option(
        None, "Weight type. Default: fp16 for an fp16 source, else fp32.", choices=("fp32", "fp16")
    )

    def dtype_for(self, model: Model) -> DType:
        """onnxruntime has no bf16 kernels for the CPU."""
        return F16 if super().dtype_for(model) == F16 else F32


def _check(model: DecoderModel, options: OnnxOptions) -> Iterator[str]:
    config, context = model.config, usable_context(model.config)
    if any(latent.value_dim > latent.head_dim for latent in config.find_all(LatentAttention)):
        raise UnsupportedError("The ONNX cache has one size for keys and values, and this model's values are longer.")
    if any(attention.alibi and attention.soft_cap for attention in config.find_all(Attention)):
        raise MissingFeatureError("onnx", ["attention-soft-cap"], "It has that only without ALiBi.")
    if ropes(config) and context > LONGEST_CONTEXT:
        raise UnsupportedError(
            f"The ONNX graph holds rope as tables, which a context of {context:,} tokens would make too large. "
            f"Shorten it with --set max_position_embeddings={LONGEST_CONTEXT} or less."
        )
    if any(rope.scaling and rope.scaling.kind == "dynamic" for rope in ropes(config)):
        yield Coded(
            "dynamic-rope-cut",
            f"Fixed tables cannot hold dynamic rope scaling. The graph is exact up to {context:,} tokens, where the "
            "scaling would start, and fails beyond.",
        )


def _plan(model: DecoderModel, options: OnnxOptions, name: str) -> Plan:
    dtype = options.dtype_for(model)
    files = {"genai_config.json": json_bytes(genai_config(model)), **companion_files(model)}
    notes = ["The graph needs onnxruntime 1.27 or later."]
    try:
        model, _, keys = fit(model)
        files["config.json"] = config_file(model, keys, dtype)
    except UnsupportedError as error:
        notes.append(f"There is no config.json, which onnxruntime and onnxruntime-genai do without. {error}")
    if (length := cached_context(model.config)) < usable_context(model.config):
        notes.append(
            f"onnxruntime-genai stops at {length:,} tokens, where LongRoPE changes its factors and the cache goes "
            "stale. `weightcast run` goes on: it feeds the whole sequence again there."
        )
    if model.dtype == BF16 and not options.dtype:
        notes.append("A bf16 graph does not load on the CPU, so this one is fp32. --dtype fp16 halves its size.")
    if not has_tokenizer(model):
        notes.append("The source has no tokenizer, so the folder has none. Give one with --tokenizer PATH.")
    return Plan(
        [*onnx_files(decoder_graph(model, dtype)), *small_files(files)],
        usage=lambda path: [shlex.join(["weightcast", "run", path, "--prompt", "Once upon a time"])],
        warnings=sampling_warnings(model),
        notes=notes,
        chosen={"dtype": name_of(dtype)},
    )


EXPORTER = Exporter(
    name="onnx",
    summary="An ONNX decoder with a key/value cache, for onnxruntime and onnxruntime-genai.",
    options=OnnxOptions,
    features=FEATURES,
    check=_check,
    plan=_plan,
    examples=(
        "weightcast export onnx HuggingFaceTB/SmolLM2-135M-Instruct smol-onnx/",
        "weightcast export onnx Qwen3-0.6B/ qwen-onnx/ --dtype fp16",
    ),
)

"""Hugging Face folders, which transformers 4.57 and 5 read alike and most engines serve."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass

from ...canonical.features import FEATURES
from ...canonical.model import DecoderModel, Model
from ...common.errors import InputError
from ...common.fields import byte_count
from ...families import portable_config
from ...quantization.schemes import offered_by
from ...runtime_formats.plan import OutputFile, Plan
from ...tensors import dtypes
from ...tensors.dtypes import BF16, F16, DType
from ..base import Exporter, option
from ..schemes import UNCALIBRATED_CACHE, QuantOptions, kv_scales, parse_scheme
from ..server_options import local_folder
from ..travel import is_tokenizer_file
from .as_stored import as_stored
from .form import prepare, refuse_mlx_towers, stored_form
from .pytorch_backend import serve_commands, server_files
from .quant.choice import keeps
from .quant.headers import header_metadata
from .quant.keep import keep
from .quant.rounding import declares_kv_cache, round_linears
from .respelled import config_file, fit, respelled
from .shards import weight_files
from .usage import loading_code

__all__ = ["EXPORTER", "config_file", "fit"]

_QUANT = ("keep", "none", *offered_by("hf"))


@dataclass(frozen=True)
class HfOptions(QuantOptions):
    max_shard_size: int = option(
        5 * 10**9, "The most weights in one file, such as 500MB. Default: 5GB.", kind=byte_count
    )
    quant: str | None = option(
        None,
        "Keep a quantised source's codes, dequantise them, or round to a scheme. fp8 and fp8-block need no data.",
        kind=lambda value: parse_scheme(value, _QUANT),
        choices=_QUANT,
    )


def check(model: Model, options: HfOptions) -> list[str]:
    options.refuse_contradictions(model)
    if options.kv_cache and not (options.rounds_to and declares_kv_cache(options.rounds_to)):
        raise InputError("A folder declares its kv cache only with --quant fp8-static, nvfp4 or fp8. Add one of those.")
    if checkpoint := stored_form(model, options):
        refuse_mlx_towers(model, checkpoint)
    else:
        fit(model.as_decoder())
    is_uncalibrated = options.kv_cache and not (isinstance(model, DecoderModel) and kv_scales(model))
    return [UNCALIBRATED_CACHE] if is_uncalibrated else []


def _asked_dtype(model: Model, options: HfOptions) -> DType | None:
    """Quantised kernels compute in 16 bits, and TensorRT-LLM's for blocks only in bf16."""
    asked = dtypes.BY_NAME.get(options.dtype or "", model.trained_dtype)
    if options.dtype or not (scheme := options.rounds_to):
        return asked
    fitting = (BF16,) if scheme.weights.is_in_squares else (BF16, F16)
    return asked if options.dtype_for(model) in fitting else BF16


def plan(model: Model, options: HfOptions, name: str) -> Plan:
    asked, checkpoint, is_kept = _asked_dtype(model, options), stored_form(model, options), keeps(model, options)
    dtype = options.dtype_for(model) if asked is None else asked
    contents = as_stored(model, checkpoint, asked) if checkpoint else respelled(model.as_decoder(), asked, dtype)
    if is_kept:
        keep(contents, model, is_as_stored=checkpoint is not None)
    elif options.rounds_to:
        round_linears(contents, model, options.rounds_to, options)
    has_tokenizer = any(map(is_tokenizer_file, contents.files))
    notes = [] if has_tokenizer else ["The source has no tokenizer, so none is written. --tokenizer PATH adds one."]
    config = portable_config(contents.config)
    # Python reads Infinity, which some configs hold.
    files = {"config.json": (json.dumps(config, indent=2, default=str) + "\n").encode(), **contents.files}
    files |= server_files(model, config)
    chosen = {"dtype": dtypes.name_of(dtype), "form": "stored" if checkpoint else "respelled"}
    if is_kept:
        chosen["quant"] = "keep"
    if model.checkpoint and model.checkpoint.is_wrapper:
        chosen["modalities"] = "all" if checkpoint else "text"

    def usage(path: str) -> list[str]:
        if contents.is_for_trtllm:
            return serve_commands(path, model, config)
        folder, fetch = local_folder(path)
        return [*fetch, shlex.join(["python", "-c", loading_code(config, contents.files), folder])]

    return Plan(
        [
            *(OutputFile(path, [data]) for path, data in files.items()),
            *weight_files(contents.take_rounded(), options.max_shard_size, header_metadata(model) if is_kept else {}),
        ],
        usage,
        warnings=contents.warnings,
        notes=[*notes, *contents.notes],
        chosen=chosen,
    )


EXPORTER = Exporter(
    "hf",
    "A Hugging Face folder, for transformers, vLLM and TensorRT-LLM 1.3.",
    HfOptions,
    FEATURES.keys(),  # `fit` decides, by writing a family's config and reading it back.
    check,
    plan,
    examples=(
        "weightcast export hf Llama3.1-8B/ out/",
        "weightcast export hf base/ merged/ --lora adapter/ --max-shard-size 2GB",
        "weightcast export hf Llama3.1-8B/ fp8/ --quant fp8-block",
        "weightcast export hf Llama3.1-8B/ fp4/ --quant nvfp4 --calibrate prompts.jsonl",
    ),
    by_name=True,
    prepare=prepare,
)

"""Hugging Face folders, which transformers 4.57 and 5 read alike and most engines serve."""

from __future__ import annotations

import json

from ...canonical.features import FEATURES
from ...canonical.model import DecoderModel, Model
from ...common.errors import InputError
from ...families import portable_config
from ...quantization.schemes import SCHEMES
from ...runtime_formats.plan import OutputFile, Plan
from ...runtime_formats.quantized.form import FLOATS, MODELOPT_FILE, Form, declared_form
from ...runtime_formats.text import parse_json
from ...tensors import dtypes
from ...tensors.dtypes import BF16, DType
from ..base import Exporter
from ..schemes import AUTO, UNCALIBRATED_CACHE, UNSCALED_CACHE, kv_scales
from ..travel.kinds import is_tokenizer_file
from .as_stored import as_stored
from .engines import Folder, commands, dtype_warnings, refuse_unloadable, serving_notes
from .form import prepare, refuse_mlx_towers, stored_form
from .options import HfOptions
from .pytorch_backend import server_files
from .quant.choice import keeps, quantized_checkpoint
from .respelled import fit, respelled
from .shards import weight_files


def check(model: Model, options: HfOptions) -> list[str]:
    options.refuse_contradictions(model)
    if options.kv_cache and (options.rounds_to is None or options.rounds_to.weights.is_in_squares):
        raise InputError(
            "A folder declares its kv cache only with a --quant scheme, and not fp8-block. Use --quant fp8."
        )
    if checkpoint := stored_form(model, options):
        refuse_mlx_towers(model, checkpoint)
    else:
        fit(model.as_decoder())
    if options.kv_cache and not isinstance(model, DecoderModel):
        return [UNSCALED_CACHE]
    return [UNCALIBRATED_CACHE] if options.kv_cache and not kv_scales(model.as_decoder()) else []


def _asked_dtype(model: Model, options: HfOptions) -> DType | None:
    """Quantised kernels compute in 16 bits, and some only in bf16."""
    asked = dtypes.BY_NAME.get(options.dtype or "", model.trained_dtype)
    scheme = SCHEMES["nvfp4"] if options.quant == AUTO else options.rounds_to
    if options.dtype or not scheme:
        return asked
    from .quant.arrangement import dtypes_for

    is_fitting = dtypes.name_of(options.dtype_for(model)) in dtypes_for(scheme.name, options.engine)
    return asked if is_fitting else BF16


def plan(model: Model, options: HfOptions, name: str) -> Plan:
    asked, checkpoint, is_kept = _asked_dtype(model, options), stored_form(model, options), keeps(model, options)
    dtype = options.dtype_for(model) if asked is None else asked
    contents = as_stored(model, checkpoint, asked) if checkpoint else respelled(model.as_decoder(), asked, dtype)
    if options.engine:  # No scheme helps an engine that lacks the model's class.
        refuse_unloadable(Folder.of(portable_config(contents.config), Form(FLOATS, FLOATS), {}), options.engine)
    copied = quantized_checkpoint(model) if is_kept else None
    units, metadata = [], {}
    if copied:  # An export in floats imports none of the four ways to quantise.
        from .quant.keep import header_metadata, restore_codes

        if copied is not checkpoint:  # It is not simply the source as that is stored.
            restore_codes(copied, contents, model)
        metadata = header_metadata(model, copied)
    elif is_kept:
        from .quant.moving import move

        move(contents, model, options.engine, dtype)
    elif options.quant == AUTO:
        from .quant.mixing import mix_linears

        units = mix_linears(contents, model, options, dtype)
    elif options.rounds_to:
        from .quant.rounding import round_linears

        round_linears(contents, model, options.rounds_to, options, dtype)
    has_tokenizer = any(map(is_tokenizer_file, contents.files))
    notes = [] if has_tokenizer else ["The source has no tokenizer, so none is written. --tokenizer PATH adds one."]
    config = portable_config(contents.config)
    side = contents.files.get(MODELOPT_FILE)
    form = declared_form(config, parse_json(side, MODELOPT_FILE) if isinstance(side, bytes) else None)
    folder = Folder.of(config, form, contents.tensors)
    if options.engine:
        refuse_unloadable(folder, options.engine)
    if options.rounds_to or (options.engine and not copied):
        contents.warnings += dtype_warnings(folder, options.engine, dtype)
    # Python reads Infinity, which some configs hold.
    files = {"config.json": (json.dumps(config, indent=2, default=str) + "\n").encode(), **contents.files}
    if options.engine in (None, "trtllm"):
        files |= server_files(model, config)
    chosen = {"dtype": dtypes.name_of(dtype), "form": "stored" if checkpoint else "respelled"}
    if is_kept:
        chosen["quant"] = "keep"
    if model.checkpoint and model.checkpoint.is_wrapper:
        chosen["modalities"] = "all" if checkpoint else "text"
    return Plan(
        [
            *(OutputFile(path, [data]) for path, data in files.items()),
            *weight_files(contents.take_rounded(), options.max_shard_size, metadata),
        ],
        lambda path: commands(path, model, folder, contents.files, options.engine),
        warnings=contents.warnings,
        notes=[*notes, *contents.notes, *serving_notes(folder, options.engine)],
        chosen=chosen,
        units=units,
        settled=contents.settled,
    )


EXPORTER = Exporter(
    "hf",
    "A Hugging Face folder, for TensorRT-LLM 1.3, vLLM, SGLang and transformers.",
    HfOptions,
    FEATURES.keys(),  # `fit` decides, by writing a family's config and reading it back.
    check,
    plan,
    examples=(
        "weightcast export hf Llama3.1-8B/ out/",
        "weightcast export hf base/ merged/ --lora adapter/ --max-shard-size 2GB",
        "weightcast export hf Llama3.1-8B/ fp8/ --quant fp8-block",
        "weightcast export hf Llama3.1-8B/ int4/ --quant int4-group --for trtllm",
        "weightcast export hf Llama3.1-8B/ fp4/ --quant nvfp4 --calibrate prompts.jsonl",
    ),
    by_name=True,
    prepare=prepare,
)

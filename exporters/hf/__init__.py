"""Hugging Face folders, which transformers 4.57 and 5 read alike and most engines serve."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass

from ...canonical.features import FEATURES
from ...canonical.model import Model
from ...common.fields import byte_count
from ...runtime_formats.plan import OutputFile, Plan
from ...runtime_formats.text import json_bytes
from ...tensors import dtypes
from ...tensors.dtypes import DType
from ..base import Exporter, Options, option
from ..schemes import parse_scheme
from . import fp8
from .as_stored import as_stored
from .contents import Contents
from .form import prepare, stored_form
from .respelled import config_file, fit, respelled
from .shards import weight_files
from .side_files import is_tokenizer_file
from .usage import loading_code

__all__ = ["EXPORTER", "config_file", "fit"]


@dataclass(frozen=True)
class HfOptions(Options):
    max_shard_size: int = option(
        5 * 10**9, "The most weights in one file, such as 500MB. Default: 5GB.", kind=byte_count
    )
    quant: str | None = option(
        None,
        "e4m3 weights with a scale for each row, for TensorRT-LLM 1.3.",
        kind=lambda value: parse_scheme(value, ["fp8"]),
        choices=("fp8",),
    )


def check(model: Model, options: HfOptions) -> list[str]:
    if stored_form(model, options):
        return []
    model, family, _ = fit(model)
    return list(fp8.caveats(model, family)) if options.quant else []


def plan(model: Model, options: HfOptions, name: str) -> Plan:
    asked, dtype = dtypes.BY_NAME.get(options.dtype or "", model.trained_dtype), options.dtype_for(model)
    checkpoint = stored_form(model, options)
    contents = as_stored(model, checkpoint, asked) if checkpoint else respelled(model, asked, dtype)
    if options.quant:
        _quantize(contents, fit(model)[0], dtype)
    has_tokenizer = any(map(is_tokenizer_file, contents.files))
    notes = [] if has_tokenizer else ["The source has no tokenizer, so none is written. --tokenizer PATH adds one."]
    command = contents.command or ["python", "-c", loading_code(contents.config, has_tokenizer)]
    # Python reads Infinity, which some configs hold.
    files = {"config.json": (json.dumps(contents.config, indent=2, default=str) + "\n").encode(), **contents.files}
    return Plan(
        [
            *(OutputFile(path, [data]) for path, data in files.items()),
            *weight_files(contents.rounded(), options.max_shard_size),
        ],
        lambda path: [shlex.join([*command, path])],
        warnings=contents.warnings,
        notes=[*notes, *contents.notes],
        chosen={"dtype": dtypes.name_of(dtype)},
    )


def _quantize(contents: Contents, model: Model, dtype: DType) -> None:
    assert contents.slots
    contents.tensors, excluded = fp8.quantized(model, contents.slots, dtype)
    side_file, contents.config["quantization_config"] = fp8.declarations(excluded)
    contents.files["hf_quant_config.json"], contents.command, contents.dtypes = (
        json_bytes(side_file),
        ["trtllm-serve"],
        {},
    )
    contents.notes.append(fp8.NOT_FOR_TRANSFORMERS)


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
        "weightcast export hf Llama3.1-8B/ fp8/ --quant fp8",
    ),
    by_name=True,
    prepare=prepare,
)

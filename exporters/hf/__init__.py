"""Hugging Face folders, which transformers 4.57 and 5 read alike and most engines serve."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...canonical import rewrite
from ...canonical.features import FEATURES
from ...canonical.model import Model
from ...canonical.parts.norm import Norm
from ...common.errors import UnsupportedError
from ...families import Family, family_expressing
from ...runtime_formats.plan import OutputFile, Plan, small_files
from ...runtime_formats.safetensors import safetensors_file
from ...runtime_formats.text import json_bytes
from ...tensors import dtypes
from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor
from ..base import Exporter, Options, option
from ..companions import companion_files, token_ids
from ..schemes import parse_scheme
from . import fp8
from .casting import cast_unless_delicate

GENERATE = (
    "import sys, transformers; "
    'print(transformers.pipeline("text-generation", sys.argv[1])("Once upon a time", max_new_tokens=20))'
)
LOAD = "import sys, transformers; print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]))"


def byte_count(value: Any) -> int:
    """Bytes, or a number with a unit: GB is 10**9 and GiB is 2**30, as in transformers."""
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(value).strip().upper()):
        amount, prefix, binary = match.groups(" ")
        if size := int(float(amount) * (1024 if binary == "I" else 1000) ** " KMGT".index(prefix)):
            return size
    raise ValueError("a size such as 5GB or 500MiB")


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


def fit(model: Model) -> tuple[Model, Family, dict[str, Any]]:
    """The first form of the model that a family expresses, that family, and its config keys."""
    refusals = []
    for form in _forms(model):
        try:
            return form, *family_expressing(form.config, model.family)
        except UnsupportedError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _forms(model: Model) -> Iterator[Model]:
    """The model, then others that compute the same: another format may have left it between two families."""
    yield model
    if all(norm.kind == "rms" and not norm.offset for norm in model.config.find_all(Norm)):
        yield rewrite.with_norm_offset(model, True)
    model = rewrite.fold_embedding_scale(rewrite.fold_norm_offset(model))
    yield model
    for more in ({}, {"mlp": True}, {"mlp": True, "head": True}):
        yield rewrite.with_zero_biases(model, qkv=True, out=True, **more)


def check(model: Model, options: HfOptions) -> list[str]:
    model, family, _ = fit(model)
    return list(fp8.caveats(model, family)) if options.quant else []


def plan(model: Model, options: HfOptions, name: str) -> Plan:
    dtype = options.dtype_for(model)
    model, family, keys = fit(model)
    slots, files = family.namings[0].slots(model.config), companion_files(model)
    notes = [] if model.tokenizer else ["The source has no tokenizer, so none is written. --tokenizer PATH adds one."]
    if family.model_type != model.family:
        notes.append(f"It is written as {family.architecture}, which computes the same.")
    if options.quant:
        tensors, excluded = fp8.quantized(model, slots, dtype)
        side_file, keys["quantization_config"] = fp8.declarations(excluded)
        files["hf_quant_config.json"], command = json_bytes(side_file), ["trtllm-serve"]
        notes.append(fp8.NOT_FOR_TRANSFORMERS)
    else:
        cast = {spec.name: cast_unless_delicate(model, spec, dtype) for spec in model.config.tensors()}
        tensors = {name: slot.write(cast) for name, slot in slots.items()}
        command = ["python", "-c", GENERATE if model.tokenizer else LOAD]
    return Plan(
        [
            *small_files({"config.json": config_file(model, keys, dtype), **files}),
            *_weight_files(tensors, options.max_shard_size),
        ],
        lambda path: [shlex.join([*command, path])],
        notes=notes,
        chosen={"dtype": dtypes.name_of(dtype)},
    )


def config_file(model: Model, keys: Mapping[str, Any], dtype: DType) -> bytes:
    """config.json, given a family's keys. A missing id is null, or transformers would take its class's default."""
    ids = token_ids(model)
    if (model.generation.pad_id or 0) >= model.config.vocab_size:
        ids["pad_token_id"] = None  # transformers cannot build an embedding that lacks its padding row.
    return json_bytes({**keys, **ids, "torch_dtype": dtype.name, "dtype": dtype.name})


def _weight_files(tensors: Mapping[str, Tensor], limit: int) -> list[OutputFile]:
    """One file, or shards and their index. A tensor above the limit gets a shard of its own."""
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        return [safetensors_file("model.safetensors", tensors, {"format": "pt"})]
    files = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    return [
        *small_files({"model.safetensors.index.json": json_bytes(index)}),
        *(safetensors_file(file, shard, {"format": "pt"}) for file, shard in files.items()),
    ]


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
)

"""GGUF, for llama.cpp and the programs built on it. docs/reference/gguf.md has the details."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from ...canonical.model import DecoderModel
from ...common.errors import UnsupportedError, listing
from ...common.fields import byte_count
from ...quantization.schemes import offered_by
from ...runtime_formats.gguf.layout import PART_NAME
from ...runtime_formats.gguf.writer import Value, gguf_files
from ...runtime_formats.plan import Plan
from ...tensors import dtypes
from ...tensors.compose import from_array
from ..base import Exporter, engine_option, option
from ..schemes import RoundingOptions
from ..travel.card import card_of
from .about import about_keys
from .architecture import JUDGED_BY_RULES
from .catalogue import ARCHITECTURES
from .fit import fit
from .ollama import fit_for_ollama, tokenizer_for_ollama, with_modelfile
from .tensors import stored_tensors
from .text import SAMPLING, text_statement

_QUANT = offered_by("gguf")
_FILE_TYPES = {"fp32": 0, "fp16": 1, "q4_0": 2, "q8_0": 7, "bf16": 32}
_REWRITTEN = ("norm-offset", "gelu-erf")


def _block_type(value: object) -> str:
    name = str(value).lower().replace("-", "_")
    if name in _QUANT:
        return name
    if re.fullmatch(r"[it]?q\d_\w+", name, re.ASCII):
        raise UnsupportedError(
            f"weightcast writes q8_0 and q4_0, and llama.cpp makes {name.upper()} from a 16-bit file. Export without "
            f"--quant, and then run: llama-quantize model.gguf model-{name.upper()}.gguf {name.upper()}"
        )
    raise ValueError(f"one of {', '.join(_QUANT)}")


@dataclass(frozen=True)
class GgufOptions(RoundingOptions):
    engine: str | None = engine_option(("llama.cpp", "ollama"))
    quant: str | None = option(
        None, "Blocks of 8 or 4 bits. llama-quantize makes the other types.", kind=_block_type, choices=_QUANT
    )
    max_shard_size: int | None = option(
        None, "The most weights in one file, such as 40GB. Default: one file.", kind=byte_count
    )


def _check(model: DecoderModel, options: GgufOptions) -> Iterable[str]:
    options.refuse_contradictions(model)
    return fit(model).statement.caveats


def _plan(model: DecoderModel, options: GgufOptions, name: str) -> Plan:
    dtype, tokenizer = options.dtype_for(model), model.require_tokenizer("gguf")
    found = fit(model)
    notes = [f"Architecture: {found.architecture.name}."]
    if options.engine == "ollama":
        tokenizer = tokenizer_for_ollama(tokenizer, found.architecture.name, notes)
    text = text_statement(model, tokenizer)
    splitting = text.keys.get("tokenizer.ggml.pre")
    if options.engine != "llama.cpp":
        found = fit_for_ollama(found, splitting, notes, is_asked_for=options.engine == "ollama")
    architecture, model, statement = found
    stem = part["stem"] if (part := PART_NAME.fullmatch(name)) else name.removesuffix(".gguf")
    stored = stored_tensors(model, architecture.names, dtype, options)
    keys: dict[str, Value] = {
        "general.architecture": architecture.name,
        "general.type": "model",
        "general.file_type": _FILE_TYPES[options.quant or dtypes.name_of(dtype)],
        "general.quantization_version": 2,
        **{f"{architecture.name}.{key}": value for key, value in statement.keys.items()},
        **text.keys,
        **about_keys(card_of(model, text.caveats), stem, text.keys.get("general.name")),
    }
    tables = {table: from_array(values) for table, values in statement.tables.items()}
    if stored.unquantized:
        notes.append(
            f"These stay {dtypes.name_of(dtype)}, as their rows are not whole blocks: {listing(stored.unquantized, 3)}."
        )
    plan = Plan(
        gguf_files(name, keys, tables | stored.tensors, options.max_shard_size),
        lambda path: _usage(path, options),
        warnings=text.caveats,
        notes=notes,
        chosen={"dtype": dtypes.name_of(dtype)},
        sampling=(*SAMPLING, "top_k", "do_sample"),
        tokenizer_settings=["add_eos_token", *(f"chat template {name}" for name in tokenizer.named_templates)],
    )
    if options.engine == "ollama":
        return with_modelfile(plan, model, tokenizer, architecture.name, splitting, stem)
    return plan


def _usage(path: str, options: GgufOptions) -> list[str]:
    commands = [shlex.join(["llama-cli", "-m", path])]
    if not options.quant:
        smaller = os.path.splitext(path)[0] + "-Q4_K_M.gguf"
        commands.append(shlex.join(["llama-quantize", path, smaller, "Q4_K_M"]) + "  # or first this, for a K type")
    return commands


EXPORTER = Exporter(
    name="gguf",
    summary="One file with weights and tokenizer, for llama.cpp and Ollama.",
    options=GgufOptions,
    features={*JUDGED_BY_RULES, *_REWRITTEN}.union(*(each.needs | each.takes for each in ARCHITECTURES)),
    check=_check,
    plan=_plan,
    suffix=".gguf",
    examples=(
        "weightcast export gguf HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf",
        "weightcast export gguf my-model my.gguf --for ollama",
        "weightcast export gguf base/ merged.gguf --lora adapter/ --quant q8_0",
        "weightcast export gguf Llama3.1-70B/ llama.gguf --max-shard-size 40GB",
    ),
    facts=lambda model: {"architecture": fit(model).architecture.name},
)

"""GGUF, for llama.cpp and the programs built on it. docs/reference/gguf.md has the details."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ...canonical.model import DecoderModel
from ...common.errors import UnsupportedError
from ...common.fields import byte_count
from ...runtime_formats.gguf.layout import stem_of
from ...runtime_formats.gguf.writer import Value, gguf_files
from ...runtime_formats.plan import Plan
from ...tensors import dtypes
from ...tensors.compose import from_array
from ..base import Exporter, engine_option, option
from ..schemes import AUTO, BudgetOptions
from ..serving.cells import engines_for
from ..travel.card import card_of
from .about import about_keys
from .architecture import JUDGED_BY_RULES
from .catalogue import ARCHITECTURES
from .fit import fit
from .matrices import stored_matrices
from .mixes import MIXES, OTHER_NAMES, file_type
from .ollama import fit_for_ollama, tokenizer_for_ollama, with_modelfile
from .pooling import POOLING_TYPES, refuse_unscored, with_asked_pooling
from .projector import tower_of
from .tensors import named_tensors, take_keys
from .text import SAMPLING, text_statement
from .whole import other_parts

_QUANT = (*MIXES, AUTO, "keep", "none")
_REWRITTEN = ("norm-offset", "gelu-erf")


def _block_type(value: object) -> str:
    name = str(value).lower().replace("-", "_")
    name = OTHER_NAMES.get(name, name)
    if name in _QUANT:
        return name
    if re.fullmatch(r"[it]q[123]_\w+|q2_k_s", name, re.ASCII):
        raise UnsupportedError(
            f"weightcast does not write {name.upper()}, which llama.cpp makes from a 16-bit file. Export without "
            f"--quant, and then run: llama-quantize --imatrix imatrix.gguf model.gguf smaller.gguf {name.upper()}"
        )
    raise ValueError(f"one of {', '.join(_QUANT)}")


@dataclass(frozen=True)
class GgufOptions(BudgetOptions):
    engine: str | None = engine_option(engines_for("gguf"))
    quant: str | None = option(
        None,
        "One of llama.cpp's mixes, such as q4_k_m; the best mix for a budget; the source's codes; or floats.",
        kind=_block_type,
        choices=_QUANT,
    )
    max_shard_size: int | None = option(
        None, "The most weights in one file, such as 40GB. Default: one file.", kind=byte_count
    )
    pooling: str | None = option(
        None, "Make an embedding model or a reranker of a folder that does not say it is one.", choices=[*POOLING_TYPES]
    )


def _check(model: DecoderModel, options: GgufOptions) -> Iterable[str]:
    options.refuse_contradictions(model)
    found = fit(model)
    if options.modalities != "text":
        tower_of(model)
    if model.pooling:
        refuse_unscored(model.pooling, found.architecture.name, options.engine)
    return found.statement.caveats


def _plan(model: DecoderModel, options: GgufOptions, name: str) -> Plan:
    dtype, tokenizer = options.dtype_for(model), model.require_tokenizer("gguf")
    found = fit(model)
    notes: list[str] = []
    if options.engine == "ollama" and not model.pooling:
        tokenizer = tokenizer_for_ollama(tokenizer, found.architecture.name, notes)
    text = text_statement(model, tokenizer)
    splitting = text.keys.get("tokenizer.ggml.pre")
    if options.engine != "llama.cpp":
        found = fit_for_ollama(found, splitting, notes, is_asked_for=options.engine == "ollama")
    architecture, model, statement = found
    stem = stem_of(name)
    tensors, matrices = named_tensors(model, architecture.names)
    from_tensors, read_early = take_keys(tensors)
    stored = stored_matrices(matrices, found, options)
    keys: dict[str, Value] = {
        "general.architecture": architecture.name,
        "general.type": "model",
        "general.file_type": file_type(options.quant, stored.sizes_in_layers()),
        "general.quantization_version": 2,
        **{f"{architecture.name}.{key}": value for key, value in statement.keys.items()},
        **from_tensors,
        **text.keys,
        **about_keys(card_of(model, text.caveats), stem, text.keys.get("general.name")),
    }
    others = other_parts(found, options, keys, stem, options.engine)
    tables = {table: from_array(values) for table, values in statement.tables.items()}
    chosen = {"dtype": dtypes.name_of(dtype)}
    if stored.kept and not options.quant:
        chosen["quant"] = "keep"
    if options.quant == "keep" and stored.is_dequantised:
        chosen["rounding"] = options.method()
    plan = Plan(
        gguf_files(
            name, keys | others.keys, tables | tensors | stored.tensors | others.tensors, options.max_shard_size
        ),
        others.usage,
        read_early=read_early,
        warnings=[*text.caveats, *stored.warnings],
        notes=[f"Architecture: {architecture.name}.", *notes, *stored.notes],
        chosen=chosen,
        sampling=(*SAMPLING, "top_k", "do_sample"),
        tokenizer_settings=["add_eos_token", *(f"chat template {name}" for name in tokenizer.named_templates)],
        settled=() if stored.is_dequantised else ("dequantised",),
        units=stored.units,
    )
    if options.engine == "ollama":
        plan = with_modelfile(plan, model, tokenizer, architecture.name, splitting, stem, others.projector)
    return others.added_to(plan)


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
        "weightcast export gguf my-model small.gguf --quant q4_k_m",
        "weightcast export gguf my-model best.gguf --quant auto --max-size 4GB --calibrate builtin",
        "weightcast export gguf base/ merged.gguf --lora adapter/ --quant q8_0",
        "weightcast export gguf Llama3.1-70B/ llama.gguf --max-shard-size 40GB",
    ),
    whole=True,
    prepare=lambda model, options: with_asked_pooling(model, options.pooling),
    facts=lambda model: {"architecture": fit(model).architecture.name},
)

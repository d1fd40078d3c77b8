"""A LoRA adapter as TensorRT-LLM serves it beside an unchanged base."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...common.coded import Coded
from ...runtime_formats.plan import Plan, small_files
from ...tensors.dtypes import name_of
from ..base import Exporter, Options
from ..server_options import SERVER_FILE, cache_options, local_folder, options_files, windows
from ..trtllm.architectures import FEATURES, architectures_for
from .adapter import Entry, entries_of
from .building import fit_of
from .files import array_files, peft_files
from .modules import PYTORCH_MODULES

_BASE = "The base is exported apart, without --lora. The server uses the base's tokenizer, never an adapter's."


def _plan(model: DecoderModel, options: Options, name: str) -> Plan:
    architecture, dtype = architectures_for(model)[0], options.dtype_for(model)
    entries = entries_of(model, architecture, dtype)
    rank, targets = entries[0].factors[0].a.rows, list(dict.fromkeys(entry.module.target for entry in entries))
    files = [*peft_files(entries, rank), *array_files(entries, rank)]
    for_pytorch = all(entry.module in PYTORCH_MODULES for entry in entries) and not model.config.layers[-1].experts
    for_engine = "attn_qkv" not in targets or not for_pytorch
    if for_pytorch:
        settings = {"lora_config": {"lora_target_modules": targets, "max_lora_rank": rank}}
        files += small_files(options_files(settings | cache_options(windows(model.config))))

    def usage(path: str) -> list[str]:
        folder, commands = local_folder(path)
        if for_engine:
            commands.append(shlex.join(["weightcast", "build", "CHECKPOINT", "ENGINE_DIR", "--lora", folder]))
        if for_pytorch:
            commands.append(shlex.join(["trtllm-serve", "BASE", "--extra_llm_api_options", f"{folder}/{SERVER_FILE}"]))
        return commands

    return Plan(
        files,
        usage,
        warnings=list(_caveats(model, entries)),
        notes=[_BASE if for_pytorch else f"{_BASE} This adapter is for an engine only, not for the PyTorch backend."],
        chosen={"dtype": name_of(dtype), "rank": rank, "modules": targets, "fits": fit_of(model.config)},
    )


def _caveats(model: DecoderModel, entries: Sequence[Entry]) -> Iterator[str]:
    targets, attention = {entry.module.target for entry in entries}, model.config.first(Attention)
    if "attn_dense" in targets and attention.heads * attention.head_dim != model.config.hidden_size:
        yield Coded(
            "trtllm-lora-output-size",
            "TensorRT-LLM's C++ runtime takes o_proj to be square, and this model's is not, so it may refuse or "
            "misread that part of the adapter. Compare its output with the merged model's, or merge the adapter.",
        )
    if "attn_qkv" in targets:
        yield Coded(
            "trtllm-lora-phi3",
            "TensorRT-LLM's Python cannot read back the config of a Phi-3 engine with LoRA, so serve this adapter with "
            "the PyTorch backend. The .npy arrays hold q, k and v fused, which is right only at tp 1.",
        )
    if any(target.startswith("moe_") for target in targets):
        yield Coded(
            "trtllm-lora-experts",
            "TensorRT-LLM's C++ runtime marks LoRA on experts as unfinished. Compare it with the merged model.",
        )


EXPORTER = Exporter(
    name="trtllm-lora",
    summary="The adapter of --lora alone, for TensorRT-LLM to serve unmerged.",
    options=Options,
    features=FEATURES,
    check=lambda model, options: (),
    plan=_plan,
    examples=("weightcast export trtllm-lora Llama-3.1-8B/ served/support --lora adapters/support",),
)

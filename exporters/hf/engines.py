"""Which engines load a finished folder, by the table, and the command for one of them."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...canonical.checkpoint import WIDE_FLOATS, text_section
from ...canonical.model import Model
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ...families.drafts import is_draft
from ...runtime_formats.quantized.form import BOTH, COMPRESSED, FLOATS, GPT_OSS, OTHER, Form
from ...tensors.dtypes import DType, name_of
from ...tensors.tensor import Tensor
from ..server_options import local_folder
from ..serving.cells import Cell, cell, engines_for, gpu_notes, in_words
from .pytorch_backend import class_refusal, experts_refusal, kv_heads_as_loaded, serve_commands
from .quant.kinds import experts_stored, kinds_of, with_one_expert
from .quant.linears import is_in_a_stack
from .usage import loading_code

_PRINTED_FIRST = ("transformers", "trtllm", "vllm", "sglang")
"""Whose command is printed without --for. A folder that is declared twice is so for TensorRT-LLM, which then leads."""


@dataclass(frozen=True)
class Folder:
    """What an engine goes by."""

    config: Mapping[str, Any]
    form: Form
    kinds: tuple[str, ...]
    experts: Sequence[str] = ()
    """The ways in which its experts are stored."""
    trtllm_objection: str | None = None
    """A sentence that says why TensorRT-LLM's class for it does not find its experts."""

    @classmethod
    def of(cls, config: Mapping[str, Any], form: Form, tensors: Mapping[str, Tensor]) -> Folder:
        """The table knows experts as weightcast writes them, and not the stacks that another tool quantised."""
        objection = experts_refusal(config, tensors)
        tensors = {} if form.scheme == FLOATS else with_one_expert(tensors)  # For floats, the config tells enough.
        coded = [name for name, tensor in tensors.items() if tensor.dtype not in WIDE_FLOATS]
        known = (name for name in coded if form.layout == GPT_OSS or not is_in_a_stack(name))
        weights = (name for name, tensor in tensors.items() if name.endswith(".weight") and tensor.dtype in WIDE_FLOATS)
        floats = (name for name in weights if not is_draft(name, config))
        return cls(config, form, kinds_of(config, tensors), experts_stored(known, floats), objection)

    def cell(self, engine: str) -> Cell:
        return cell(engine, self.form.scheme, self.kinds, self.experts)

    def refusal(self, engine: str) -> str | None:
        """A sentence that says why the engine does not load it, or None if it does."""
        if engine == "trtllm" and (reason := class_refusal(self.config) or self.trtllm_objection):
            return reason
        return self.layout_refusal(engine)

    def layout_refusal(self, engine: str) -> str | None:
        found, form = self.cell(engine), self.form
        if form.layout in found.layouts:
            return None
        if form.layout == OTHER:
            return f"weightcast does not know whether {found.title} loads this quantization_config."
        if form.scheme == OTHER:
            return f"{found.title} does not load this quantization_config of {form.layout}."
        return found.refusal or f"{found.title} does not load {form.scheme} in the layout of {form.layout}."

    @cached_property
    def engines(self) -> list[str]:
        """Those that load it."""
        return [engine for engine in engines_for("hf") if not self.refusal(engine)]


def refuse_unloadable(folder: Folder, engine: str) -> None:
    if reason := folder.refusal(engine):
        others = [f"--for {each}" for each in folder.engines]
        advice = f"Use {in_words(others, 'or')}." if others else "Leave --for out to write it all the same."
        raise UnsupportedError(f"{reason} {advice}")


def dtype_warnings(folder: Folder, engine: str | None, dtype: DType) -> Iterator[str]:
    """For a folder that is quantised here. The engine that was named is refused instead."""
    for found in map(folder.cell, [engine] if engine else folder.engines):
        if found.row.dtypes and name_of(dtype) not in found.row.dtypes:
            message = f"{found.title} does not compute {found.scheme} in {name_of(dtype)}. Use --dtype bf16."
            if engine:
                raise UnsupportedError(message)
            yield Coded("quantised-dtype", message)


def serving_notes(folder: Folder, engine: str | None) -> Iterator[str]:
    """Who loads a quantised folder, and what their users must know."""
    if folder.form.scheme == FLOATS:
        return
    loading = [folder.cell(each) for each in ([engine] if engine else folder.engines)]
    if engine is None:
        if loading:
            yield f"This folder is for {in_words([each.title for each in loading])}."
        for found in (folder.cell(each) for each in engines_for("hf") if each not in folder.engines):
            is_able = found.layouts and not (found.engine == "trtllm" and class_refusal(folder.config))
            advice = f" For that engine, add --for {found.engine}." if is_able else ""
            yield f"{folder.refusal(found.engine)}{advice}"
    heads = text_section(folder.config).get("num_key_value_heads")
    for found in loading:
        yield from gpu_notes(found)
        if found.row.remark:
            yield found.row.remark
        if found.row.whole_kv_heads and heads and "latent" not in folder.kinds:
            counted = kv_heads_as_loaded(folder.config, found.scheme, heads)
            yield (
                f"{found.title} does not load {found.scheme} at a tp above the {counted} kv heads that it counts. "
                "For that, use --quant fp8-static."
            )
        if found.engine == "transformers" and folder.form.layout in (COMPRESSED, BOTH):
            yield "transformers loads this folder with the package compressed-tensors."


def commands(path: str, model: Model, folder: Folder, files: Mapping[str, object], engine: str | None) -> list[str]:
    """Those that run the folder in `engine`, or else in one engine that loads it."""
    order = engines_for("hf") if folder.form.layout == BOTH else _PRINTED_FIRST
    engine = engine or next((each for each in order if each in folder.engines), None)
    if engine is None:
        return []
    if engine == "trtllm":
        return serve_commands(path, model, folder.config)
    local, fetch = local_folder(path)
    if engine == "transformers":
        return [*fetch, shlex.join(["python", "-c", loading_code(folder.config, files), local])]
    words = ["vllm", "serve"] if engine == "vllm" else ["python", "-m", "sglang.launch_server", "--model-path"]
    words += [local, "--host", "127.0.0.1"]
    if "auto_map" in folder.config:
        words.append("--trust-remote-code")
    return [*fetch, shlex.join(words)]

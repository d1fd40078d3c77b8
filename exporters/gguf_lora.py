"""A LoRA adapter as llama.cpp applies it beside an unchanged base. docs/reference/gguf-lora.md has the details."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..canonical.config import Config
from ..canonical.model import DecoderModel
from ..canonical.parts.attention import Attention
from ..canonical.parts.latent_attention import LatentAttention
from ..canonical.parts.tensor_spec import TensorSpec
from ..common.errors import InputError, UnsupportedError, listing
from ..runtime_formats.gguf.writer import Value, gguf_files
from ..runtime_formats.plan import Plan
from ..tensors import dtypes
from ..tensors.compose import pad, stack
from ..tensors.tensor import Tensor
from ..tensors.updates import Factors, NotLowRankError, Updates
from . import gguf
from .base import Exporter, Options, option
from .gguf.about import about_keys
from .gguf.fit import fit
from .other_parts import names_beside, whole_checkpoint
from .travel.card import card_of

_MERGE = "Merge the adapter instead, with `weightcast export gguf` and the same --lora."
_SERVED = {
    *("embed", "attn.o", "mlp.router", "mlp.shared_gate", "mamba.in", "mamba.out", "short_conv.in", "short_conv.out"),
    *(f"mlp.{kind}{name}" for kind in ("", "experts.", "shared.") for name in ("gate", "up", "down")),
    *(f"delta.{name}" for name in ("q", "k", "v", "gate", "beta", "step", "out")),
    *("input.gate", "input.out"),
}
"""The modules where llama.cpp applies an adapter. For any other matrix it loads the factors, and never uses them."""
_OF_PLAIN_ATTENTION = {"attn.q", "attn.k", "attn.v", "attn.gate", "attn.head_gate"}
_ENDS = ("embed.weight", "head.weight")


@dataclass(frozen=True)
class GgufLoraOptions(Options):
    dtype: str | None = option(None, "The type of the factors. Default: fp32.", choices=("fp32", "fp16", "bf16"))


def _plan(model: DecoderModel, options: GgufLoraOptions, name: str) -> Plan:
    updates, dtype = Updates(), dtypes.BY_NAME[options.dtype or "fp32"]
    if options.modalities != "text":
        _refuse_other_parts(model, updates)
    changed = [spec for spec in model.config.tensors() if updates.changes(model[spec.name])]
    if not changed:
        raise InputError("gguf-lora writes an adapter, and none is given. Add --lora ADAPTER.")
    _refuse_unserved(changed, model.config)
    base = _base_of(model, updates)
    architecture, stored, _ = fit(base)
    if stored.config.head.tied and any(spec.name in _ENDS for spec in changed):
        raise UnsupportedError(
            "The adapter changes the embedding or the lm_head. In this model they are one tensor, for which llama.cpp "
            f"takes no LoRA. {_MERGE}"
        )
    adapted = {**stored.tensors, **{spec.name: model[spec.name] for spec in changed}}
    if base.config.head.tied:
        adapted["head.weight"] = model.head
    tensors = {}
    for matrix, _, tensor in architecture.names.slots(stored.config).write(adapted):
        if updates.changes(tensor):
            b, a = _factors(tensor, updates)
            if matrix == "token_embd.weight":  # A token picks a row of A, which B then widens.
                a, b = b, a.T
            tensors[f"{matrix}.lora_a"] = a.astype(dtype)
            tensors[f"{matrix}.lora_b"] = b.astype(dtype)
    warnings: list[str] = []
    keys: dict[str, Value] = {
        "general.architecture": architecture.name,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 0.0,  # It stands for a scale of 1. Each module's own scale is in its B.
        **about_keys(card_of(model, warnings), name.removesuffix(".gguf"), None),
    }
    return Plan(
        gguf_files(name, keys, tensors),
        lambda path: [shlex.join(["llama-cli", "-m", "BASE.gguf", "--lora", path])],
        warnings=warnings,
        notes=list(_notes(architecture.name, changed)),
        chosen={"dtype": dtypes.name_of(dtype)},
        settled=("text-model-only", "dequantised"),
    )


def _notes(architecture: str, changed: list[TensorSpec]) -> Iterator[str]:
    yield f"Export the base apart, without --lora. Its file must have the architecture {architecture}."
    if architecture in ("glm4", "glm4moe") and any(spec.is_output for spec in changed):
        yield "This needs a later llama.cpp than build 9222, which aborts at LoRA on GLM-4's o_proj and down_proj."


def _refuse_other_parts(model: DecoderModel, updates: Updates) -> None:
    whole = whole_checkpoint(model)
    names = [name for name in names_beside(model) if updates.changes(whole.tensors[name])] if whole else []
    if model.pooling and model.pooling.classifier and updates.changes(model.pooling.classifier):
        names.append("the classifier")
    if names:
        raise UnsupportedError(
            f"The adapter changes {listing(names, 2)}, and llama.cpp takes LoRA only for the language model. {_MERGE}"
        )


def _refuse_unserved(changed: list[TensorSpec], config: Config) -> None:
    def is_served(spec: TensorSpec) -> bool:
        if spec.kind != "weight":
            return False
        if spec.module == "head":
            return not config.find(LatentAttention)
        if spec.module in _OF_PLAIN_ATTENTION:
            return config.find(Attention) is not None
        return spec.module in _SERVED

    if unserved := dict.fromkeys(f"{spec.module}.{spec.kind}" for spec in changed if not is_served(spec)):
        raise UnsupportedError(f"The adapter changes {listing(unserved)}, where llama.cpp applies no LoRA. {_MERGE}")


def _base_of(model: DecoderModel, updates: Updates) -> DecoderModel:
    """The model before its adapter. Merging into one of a tied embedding and head has untied them."""
    tensors = {}
    for name, tensor in model.tensors.items():
        try:
            tensors[name] = updates.base(tensor)
        except NotLowRankError as error:
            raise UnsupportedError(f"The adapter uses {error} ({name}), which GGUF cannot hold. {_MERGE}") from None
    if tensors.get("head.weight") is not tensors["embed.weight"]:
        return replace(model, tensors=tensors)
    del tensors["head.weight"]
    return replace(model, config=model.config.with_head(tied=True), tensors=tensors)


def _factors(tensor: Tensor, updates: Updates) -> Factors:
    """Those of a matrix; or of a stack of experts, as stacks of one rank."""
    if len(tensor.shape) == 2:
        return updates.factors(tensor) or Factors.zero(tensor)
    pairs = [_factors(tensor[expert], updates) for expert in range(tensor.shape[0])]
    rank = max(pair.a.rows for pair in pairs)
    return Factors(stack([pad(b, rank, axis=1) for b, _ in pairs]), stack([pad(a, rank) for _, a in pairs]))


EXPORTER = Exporter(
    name="gguf-lora",
    summary="The adapter of --lora alone, for llama.cpp and Ollama to apply unmerged.",
    options=GgufLoraOptions,
    features=gguf.EXPORTER.features,
    check=lambda model, options: (),
    plan=_plan,
    suffix=".gguf",
    examples=("weightcast export gguf-lora Llama-3.1-8B/ support.gguf --lora adapters/support",),
    whole=True,
)

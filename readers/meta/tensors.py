"""Meta's tensor names and splits, which Mistral uses too."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.model import Check, Model
from ...tensors.compose import concat, split
from ...tensors.tensor import Tensor
from ..common.checks import KEEP_BOTH, Same
from ..common.sharded import Replicas, join

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
_NAME = re.compile(r"(?P<layer>layers\.\d+\.)?(?P<module>.+?)(?P<expert>\.experts\.\d+)?(?P<matrix>\.w[123])?\.weight")
_MODULES: dict[str, tuple[str, int | None]] = {
    "tok_embeddings": ("embed", 0),
    "attention_norm": ("attn_norm", None),
    "attention.wq": ("attn.q", 0),
    "attention.wk": ("attn.k", 0),
    "attention.wv": ("attn.v", 0),
    "attention.wo": ("attn.o", 1),
    "ffn_norm": ("mlp_norm", None),
    "feed_forward.gate": ("mlp.router", None),
    "feed_forward.w1": ("mlp{}.gate", 0),
    "feed_forward.w3": ("mlp{}.up", 0),
    "feed_forward.w2": ("mlp{}.down", 1),
    "norm": ("final_norm", None),
    "output": ("head", 0),
}
"""The canonical name, and the axis along which parts join: None where each part holds the whole."""


def joined(slices: Mapping[str, Sequence[Tensor]], hidden_size: int) -> tuple[dict[str, Tensor], Check]:
    """Whole tensors under canonical names, and the check of those that every part repeats."""
    tensors, copies = {}, []
    for name, parts in slices.items():
        if name == "rope.freqs" or name.endswith(".rope.freqs"):
            continue
        match = _NAME.fullmatch(name)
        known = match and _MODULES.get(match["module"] + (match["matrix"] or ""))
        if not match or not known:
            tensors[f"unclaimed {name}"] = parts[0]
            continue
        module, axis = known
        if name == EMBEDDING and parts[0].columns != hidden_size:  # Llama 1 and 2 split it by columns.
            axis = 1
        if axis is None:
            copies.append(parts)
        canonical = f"{match['layer'] or ''}{module.format(match['expert'] or '')}.weight"
        tensors[canonical] = parts[0] if axis is None else join(parts, axis)
    return tensors, Replicas(copies)


def shares_head(slices: Mapping[str, Sequence[Tensor]]) -> bool:
    return HEAD in slices and slices[HEAD] == slices.get(EMBEDDING)


def assemble(config: Config, tensors: Mapping[str, Tensor], layout: str, family: str, check: Check) -> Model:
    """Drop what only repeats other values, and put the rows of q and k in the canonical order."""
    tensors, checks = dict(tensors), [check]
    if config.head.tied and "head.weight" in tensors and "embed.weight" in tensors:
        checks.append(Same(tensors["embed.weight"], tensors.pop("head.weight"), KEEP_BOTH))
    checks += _drop_repeated_heads(config, tensors)
    model = Model(config, tensors, layout, family, checks=tuple(checks))  # checks the shapes that the rest relies on
    ordered = {spec.name: spec.rotary.from_interleaved(model[spec.name]) for spec in config.tensors() if spec.rotary}
    return replace(model, tensors=tensors | ordered)


def _drop_repeated_heads(config: Config, tensors: dict[str, Tensor]) -> list[Check]:
    """With more parts than kv heads, neighbouring parts hold the same head."""
    attention = config.layers[0].attention
    pairs: list[tuple[Tensor, Tensor]] = []
    stored = 0
    for name, tensor in tensors.items():
        repeats, rest = divmod(tensor.rows, attention.kv_heads * attention.head_dim)
        if name.endswith((".attn.k.weight", ".attn.v.weight")) and 1 < repeats <= attention.heads and not rest:
            stored = attention.kv_heads * repeats
            heads = split(tensor, stored)
            for index, head in enumerate(heads):
                head.label = f"Head {index} of {tensor.label.removeprefix('Tensor ')}"
            pairs += [(heads[index - index % repeats], heads[index]) for index in range(stored) if index % repeats]
            tensors[name] = concat(heads[::repeats])
            tensors[name].label = tensor.label
    advice = f"The config gives {attention.kv_heads} kv heads: to keep all, use --set num_key_value_heads={stored}."
    return [Same(kept, repeat, advice) for kept, repeat in pairs]

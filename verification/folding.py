"""Brings a source into the form of its export, so that folded and padded tensors can still be compared one to one.

Nothing here is trusted: step 4 runs the result, and requires the logits of the source.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ..canonical import rewrite
from ..canonical.config import Config
from ..canonical.model import Model
from ..canonical.parts.attention import Attention
from ..canonical.parts.mlp import Mlp
from ..canonical.parts.norm import Norm
from ..tensors.compose import concat, pad, split
from ..tensors.tensor import Tensor


def in_form_of(source: Model, stored: Config, target: str) -> Model:
    """A model that computes what `source` does. Tensors that need no change are the source's own objects."""
    model, attention, mlp = source, stored.find(Attention), stored.find(Mlp)
    if not stored.head.tied:
        model = rewrite.untie(model)
    if not any(norm.offset for norm in stored.find_all(Norm)):
        model = rewrite.fold_norm_offset(model)
    if not stored.embedding.projected_from:
        model = rewrite.fold_projections(model)
    if target == "opennmt":  # It has no options for the scales and the head size, which its sizes dictate.
        model = _with_embedding_scale(model, stored.embedding.scale)
        model = _with_head_size(_with_hidden_size(model, stored.hidden_size), stored.first(Attention).head_dim)
    elif stored.embedding.scale == 1 and not stored.head.tied:
        model = rewrite.fold_embedding_scale(model)
    return rewrite.with_zero_biases(
        model,
        qkv=bool(attention and attention.qkv_bias),
        out=bool(attention and attention.out_bias),
        mlp=bool(mlp) and all(each.bias for each in stored.find_all(Mlp)),
        head=stored.head.bias,
    )


def _with_embedding_scale(model: Model, scale: float) -> Model:
    factor = model.config.embedding.scale / scale
    if math.isclose(factor, 1):
        return model
    model = rewrite.untie(model)
    config = model.config.with_embedding(scale=scale)
    return _changed(model, config, {"embed.weight": _times(model["embed.weight"], factor)})


def _with_hidden_size(model: Model, size: int) -> Model:
    """Channels of zeros lower the mean square, which the gains and epsilon make up for."""
    config = model.config
    if size <= config.hidden_size or config.wiring.norm.kind != "rms":
        return model
    share = config.hidden_size / size
    config = replace(config.map(Norm, lambda norm: replace(norm, eps=norm.eps * share)), hidden_size=size)
    tensors = {}
    for spec in config.tensors():
        tensor = _times(model[spec.name], math.sqrt(share)) if spec.role == "norm" else model[spec.name]
        for axis, length in enumerate(spec.shape):
            tensor = pad(tensor, length, axis)
        tensors[spec.name] = tensor
    return _changed(model, config, tensors)


def _with_head_size(model: Model, size: int) -> Model:
    """Pad each head with zeros, and move into q whatever the scores need beyond size ** -0.5."""
    if any(layer.attention.head_dim > size or layer.attention.qk_norm for layer in model.config.layers):
        return model
    tensors = {}
    for index, layer in enumerate(model.config.layers):
        attention, stem = layer.attention, f"layers.{index}.attn"
        for kind in ("weight", "bias") if attention.qkv_bias else ("weight",):
            q, k, v = (f"{stem}.{part}.{kind}" for part in "qkv")
            tensors[q] = _padded_heads(_times(model[q], attention.score_scale * size**0.5), attention.heads, size, 0)
            tensors |= {name: _padded_heads(model[name], attention.kv_heads, size, 0) for name in (k, v)}
        tensors[f"{stem}.o.weight"] = _padded_heads(model[f"{stem}.o.weight"], attention.heads, size, 1)
    return _changed(model, model.config.map_attention(lambda a: replace(a, head_dim=size, scale=None)), tensors)


def _padded_heads(tensor: Tensor, heads: int, size: int, axis: int) -> Tensor:
    if tensor.shape[axis] == heads * size:
        return tensor
    return concat([pad(head, size, axis) for head in split(tensor, heads, axis)], axis)


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if math.isclose(factor, 1) else tensor.map(lambda values: values * factor)


def _changed(model: Model, config: Config, tensors: Mapping[str, Tensor]) -> Model:
    return replace(model, config=config, tensors={**model.tensors, **tensors})


def folded_names(expected: Model, source: Model) -> set[str]:
    """The tensors of `expected` that were computed. A head that is the embedding and added zeros were not."""
    originals = {**source.tensors, "head.weight": source.head}
    return {name for name, tensor in expected.tensors.items() if originals.get(name, tensor) is not tensor}

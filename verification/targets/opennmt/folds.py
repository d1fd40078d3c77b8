"""OpenNMT-py has no options for the scales and the head size. Its sizes dictate them, so exports pad and rescale."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ....canonical import rewrite
from ....canonical.config import Config
from ....canonical.model import DecoderModel
from ....canonical.parts.attention import Attention
from ....canonical.parts.norm import Norm
from ....tensors.compose import concat, pad, split
from ....tensors.tensor import Tensor


def rescale_embedding(model: DecoderModel, stored: Config) -> DecoderModel:
    factor = model.config.embedding.scale / stored.embedding.scale
    if math.isclose(factor, 1):
        return model
    model = rewrite.untie(model)
    config = model.config.with_embedding(scale=stored.embedding.scale)
    tables = (spec.name for spec in config.tensors() if spec.role == "embedding")
    return _changed(model, config, {name: _times(model[name], factor) for name in tables})


def pad_hidden_size(model: DecoderModel, stored: Config) -> DecoderModel:
    """Channels of zeros lower the mean square, which the gains and epsilon make up for."""
    config, size = model.config, stored.hidden_size
    if size <= config.hidden_size or any(norm.kind != "rms" for norm in config.find_all(Norm)):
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


def pad_heads(model: DecoderModel, stored: Config) -> DecoderModel:
    """Pad each head with zeros, and move into q whatever the scores need beyond size ** -0.5."""
    size = stored.first(Attention).head_dim
    found = [layer.find(Attention) for layer in model.config.layers]
    attentions = [each for each in found if each and each.head_dim <= size and not each.qk_norm]
    if len(attentions) < len(found):  # OpenNMT-py cannot hold this model, as the comparison of configs will say.
        return model
    tensors = {}
    for spec in model.config.tensors():
        if spec.layer is None:
            continue
        attention, tensor = attentions[spec.layer], model[spec.name]
        if spec.role == "query":
            tensor = _times(tensor, attention.score_scale * size**0.5)
        if spec.role in ("query", "key", "value"):
            tensors[spec.name] = _padded_heads(tensor, spec.heads, size, axis=0)
        elif (spec.role, spec.kind) == ("attention_output", "weight"):
            tensors[spec.name] = _padded_heads(tensor, attention.heads, size, axis=1)
    config = model.config.map_attention(lambda attention: replace(attention, head_dim=size, scale=None))
    return _changed(model, config, tensors)


def _padded_heads(tensor: Tensor, heads: int, size: int, axis: int) -> Tensor:
    if tensor.shape[axis] == heads * size:
        return tensor
    return concat([pad(head, size, axis) for head in split(tensor, heads, axis)], axis)


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if math.isclose(factor, 1) else tensor.map(lambda values: values * factor)


def _changed(model: DecoderModel, config: Config, tensors: Mapping[str, Tensor]) -> DecoderModel:
    return replace(model, config=config, tensors={**model.tensors, **tensors})

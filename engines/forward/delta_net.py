"""The arithmetic of `DeltaNet`, as the plain recurrence."""

from __future__ import annotations

from ...canonical.parts.delta_net import UNIT_EPSILON, DeltaNet
from ...tensors.arrays import join, namespace, repeat, split_columns, zeros
from ...tensors.dtypes import Array
from .convolution import causal_convolution
from .functions import sigmoid, silu, softplus
from .state import State
from .weights import Weights


def run_delta_net(delta: DeltaNet, name: str, x: Array, weights: Weights, state: State) -> Array:
    xp = namespace(x)

    def unit_heads(flat: Array) -> Array:
        heads = flat.reshape(len(x), delta.key_heads, delta.key_dim)
        units: Array = heads / xp.sqrt(xp.square(heads).sum(axis=-1, keepdims=True) + UNIT_EPSILON)
        return repeat(units, delta.value_heads // delta.key_heads, axis=1)

    projected = join([weights.linear(f"{name}.{part}", x) for part in "qkv"], axis=-1)
    mixed = silu(causal_convolution(f"{name}.conv", projected, False, weights, state))
    queries, keys, values = split_columns(mixed, [delta.key_width, 2 * delta.key_width])
    queries, keys = unit_heads(queries) * delta.key_dim**-0.5, unit_heads(keys)
    values = values.reshape(len(x), delta.value_heads, delta.value_dim)

    betas = sigmoid(weights.linear(f"{name}.beta", x))
    decays = xp.exp(-xp.exp(weights.whole(f"{name}.decay.weight")) * softplus(weights.linear(f"{name}.step", x)))
    memory = state.recurrent.setdefault(name, zeros((delta.value_heads, delta.key_dim, delta.value_dim), like=x))
    outputs = xp.empty_like(values)
    for token, key in enumerate(keys):
        memory *= decays[token, :, None, None]
        correction = betas[token, :, None] * (values[token] - (key[:, None] @ memory)[:, 0])
        memory += key[:, :, None] * correction[:, None]
        outputs[token] = (queries[token, :, None] @ memory)[:, 0]

    normed = weights.norm(f"{name}.gated_norm", delta.norm, outputs).reshape(len(x), -1)
    gate = sigmoid if delta.sigmoid_gate else silu
    return weights.linear(f"{name}.out", normed * gate(weights.linear(f"{name}.gate", x)))

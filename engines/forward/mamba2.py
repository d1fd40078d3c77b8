"""The arithmetic of `Mamba2`, as the plain recurrence."""

from __future__ import annotations

from ...canonical.parts.mamba2 import Mamba2
from ...tensors.arrays import namespace, repeat, split_columns, zeros
from ...tensors.dtypes import Array
from .convolution import causal_convolution
from .functions import silu, softplus
from .state import State
from .weights import Weights


def run_mamba2(mamba: Mamba2, name: str, x: Array, weights: Weights, state: State) -> Array:
    xp = namespace(x)
    projected = weights.linear(f"{name}.in", x)
    gate, mixed, steps = split_columns(projected, [mamba.width, mamba.width + mamba.conv_channels])
    mixed = causal_convolution(f"{name}.conv", mixed, mamba.conv_bias, weights, state)
    inputs, b_and_c = split_columns(silu(mixed), [mamba.width])
    inputs = inputs.reshape(len(x), mamba.heads, mamba.head_dim)
    b_and_c = repeat(b_and_c.reshape(len(x), 2, mamba.groups, mamba.state_size), mamba.heads // mamba.groups, axis=2)

    steps = softplus(steps + weights.whole(f"{name}.step.bias"))
    steps = steps.clip(mamba.least_step, mamba.most_step)
    decays = xp.exp(-steps * xp.exp(weights.whole(f"{name}.decay.weight")))
    outputs = inputs * weights.whole(f"{name}.skip.weight")[:, None]
    memory = state.recurrent.setdefault(name, zeros((mamba.heads, mamba.head_dim, mamba.state_size), like=x))
    for token, (b, c) in enumerate(b_and_c):
        memory *= decays[token, :, None, None]
        memory += (steps[token, :, None] * inputs[token])[:, :, None] * b[:, None, :]
        outputs[token] += (memory @ c[:, :, None])[..., 0]

    gated = outputs.reshape(len(x), -1) * silu(gate)
    return weights.linear(f"{name}.out", weights.norm(f"{name}.gated_norm", mamba.norm, gated, mamba.norm_groups))

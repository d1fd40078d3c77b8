"""The arithmetic of `Experts` and their `Router`."""

from __future__ import annotations

import numpy as np

from ...canonical.parts.experts import Experts, Router
from ...tensors.dtypes import Array
from .functions import sigmoid, softmax
from .mlp import run_mlp
from .state import State
from .weights import Weights


def run_experts(experts: Experts, name: str, x: Array, weights: Weights, state: State) -> Array:
    chosen, shares = _route(experts, name, x, weights)
    result = run_mlp(experts.shared, f"{name}.shared", x, weights, state) if experts.shared else np.zeros_like(x)
    for expert in np.unique(chosen):
        tokens, slots = np.nonzero(chosen == expert)
        output = run_mlp(experts.expert, f"{name}.experts.{expert}", x[tokens], weights, state)
        result[tokens] += shares[tokens, slots, None] * output
    return result


def _route(experts: Experts, name: str, x: Array, weights: Weights) -> tuple[Array, Array]:
    """Each token's experts and their weights, both as [tokens, active]."""
    router, logits = experts.router, weights.linear(f"{name}.router", x)
    scores = softmax(logits) if router.score == "softmax" else sigmoid(logits)
    merits = scores + weights.whole(f"{name}.selection.bias") if router.selection_bias else scores
    if router.groups > 1:
        merits = _within_best_groups(router, merits)
    chosen = _descending(merits)[:, : experts.active]
    shares = np.take_along_axis(scores, chosen, axis=-1)
    if router.renormalize:
        shares /= shares.sum(axis=-1, keepdims=True) + 1e-20  # Every sigmoid may be 0.
    return chosen, shares * router.scale


def _within_best_groups(router: Router, merits: Array) -> Array:
    grouped = merits.reshape(len(merits), router.groups, -1).copy()
    group_merits = np.sort(grouped, axis=-1)[..., -2:].sum(axis=-1)
    losers = _descending(group_merits)[:, router.active_groups :]
    np.put_along_axis(grouped, losers[..., None], -np.inf, axis=1)
    return grouped.reshape(merits.shape)


def _descending(values: Array) -> Array:
    return np.argsort(-values, axis=-1, kind="stable")

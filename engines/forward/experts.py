"""The arithmetic of `Experts` and their `Router`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...canonical.parts.experts import Experts, Router
from ...common.errors import InputError
from ...tensors.arrays import beside, namespace, to_numpy
from ...tensors.dtypes import Array
from .functions import sigmoid, softmax, softplus
from .mlp import run_mlp
from .state import State
from .weights import Weights

_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "sqrt-softplus": lambda logits: np.sqrt(softplus(logits)),
}


def run_experts(experts: Experts, name: str, x: Array, weights: Weights, state: State) -> Array:
    def normed(module: str, values: Array) -> Array:
        return weights.norm(f"{name}.{module}", experts.branch_norm, values) if experts.branch_norm else values

    chosen, shares = _route(experts, name, x, weights, state)
    inputs = normed("routed_norm", x)
    if experts.latent:
        inputs = weights.linear(f"{name}.to_latent", inputs)
    result = namespace(x).zeros_like(inputs)
    for expert in np.unique(chosen):
        is_chosen = chosen == expert  # A table may name an expert twice for one token.
        tokens = np.flatnonzero(is_chosen.any(axis=-1))
        share = beside(x, (shares[tokens] * is_chosen[tokens]).sum(axis=-1, keepdims=True))
        before, after = (share, 1) if experts.router.weighs_inputs else (1, share)
        output = run_mlp(experts.expert, f"{name}.experts.{expert}", before * inputs[tokens], weights, state)
        result[tokens] += after * output
    if experts.latent:
        result = weights.linear(f"{name}.from_latent", result)
    result = normed("routed_out_norm", result)
    if experts.shared:
        shared = run_mlp(experts.shared, f"{name}.shared", normed("shared_norm", x), weights, state)
        if experts.shared_gate:
            shared = shared * sigmoid(weights.linear(f"{name}.shared_gate", x))
        result += normed("shared_out_norm", shared)
    return result / 2 if experts.averages else result


def _route(experts: Experts, name: str, x: Array, weights: Weights, state: State) -> tuple[Array, Array]:
    """Each token's experts and their weights, both as [tokens, active]. They are numpy's on any device."""
    router = experts.router
    if router.norm:
        x = weights.norm(f"{name}.router_norm", router.norm, x) * x.shape[1] ** -0.5
    logits = to_numpy(weights.linear(f"{name}.router", x))
    if router.score == "sparse-mixer":
        chosen, shares = _sparse_mixer(logits, experts.active, router.mixer_epsilon)
    elif router.table_rows:
        chosen = _from_table(f"{name}.choices.weight", experts.count, weights, state)
        shares = np.take_along_axis(_SCORES[router.score](logits), chosen, axis=-1)
    else:
        scores = _SCORES[router.score](logits)
        merits = scores + to_numpy(weights.whole(f"{name}.selection.bias")) if router.selection_bias else scores
        if router.groups > 1:
            merits = _within_best_groups(router, merits)
        # Large logits all have a sigmoid of 1, so they break its ties.
        chosen = np.lexsort((-logits, -merits))[:, : experts.active]
        shares = np.take_along_axis(scores, chosen, axis=-1)
    if router.renormalize:
        shares /= shares.sum(axis=-1, keepdims=True) + 1e-20  # Every sigmoid may be 0.
    if router.expert_scales:
        shares *= to_numpy(weights.whole(f"{name}.expert_scales.weight"))[chosen]
    return chosen, shares * router.scale


def _from_table(name: str, experts: int, weights: Weights, state: State) -> Array:
    chosen = to_numpy(weights.rows(name, state.ids)).astype(np.int64)
    if chosen.min() < 0 or chosen.max() >= experts:
        raise InputError(f"{name} names an expert that is not among the model's {experts}. The model is unsound.")
    return chosen


def _sparse_mixer(logits: Array, active: int, epsilon: float) -> tuple[Array, Array]:
    order = _descending(logits)
    ranked, shares = np.take_along_axis(logits, order, axis=-1), []
    for pick in range(active):
        left, best = ranked[:, pick:], ranked[:, pick, None]
        far = best - left > 2 * epsilon * np.maximum(np.abs(left), best)
        shares.append(softmax(np.where(far, -np.inf, left))[:, 0])
    return order[:, :active], np.stack(shares, axis=-1)


def _within_best_groups(router: Router, merits: Array) -> Array:
    grouped = merits.reshape(len(merits), router.groups, -1).copy()
    counted = 2 if router.group_score == "best-two" else 1
    group_merits = np.sort(grouped, axis=-1)[..., -counted:].sum(axis=-1)
    losers = _descending(group_merits)[:, router.active_groups :]
    np.put_along_axis(grouped, losers[..., None], -np.inf, axis=1)
    return grouped.reshape(merits.shape)


def _descending(values: Array) -> Array:
    return np.argsort(-values, axis=-1, kind="stable")

"""The graph of `Experts` and their `Router`."""

from __future__ import annotations

import numpy as np

from ...canonical.parts.experts import Experts
from ...tensors.dtypes import F32
from .builder import I64, Builder
from .mlp import mlp


def mixture(builder: Builder, name: str, experts: Experts, x: str) -> str:
    """Sort the (token, expert) pairs by expert, so that each expert multiplies only the rows that chose it."""
    op, constant = builder.op, builder.constant
    shares, chosen = route(builder, name, experts, x)
    chosen = builder.reshape(chosen, [-1])
    order = argsort(builder, chosen)
    indices = op("Range", constant(0), constant(experts.count), constant(1))
    votes = op("Cast", op("Equal", op("Unsqueeze", chosen, constant([1])), indices), to=I64)
    rows = op("Gather", x, op("Div", order, constant(experts.active)))
    counts = op("ReduceSum", votes, constant([0]), keepdims=0)
    batches = builder.graph.multi_op("Split", rows, counts, names=[""] * experts.count)
    results = [mlp(builder, f"{name}.experts.{index}", experts.expert, batch) for index, batch in enumerate(batches)]
    by_token = op("Gather", op("Concat", *results, axis=0), argsort(builder, order))
    by_token = builder.reshape(by_token, [-1, experts.active, builder.config.hidden_size])
    routed = op("ReduceSum", op("Mul", by_token, op("Unsqueeze", shares, constant([2]))), constant([1]), keepdims=0)
    if not experts.shared:
        return routed
    shared = mlp(builder, f"{name}.shared", experts.shared, x)
    if experts.shared_gate:
        shared = op("Mul", shared, op("Sigmoid", builder.linear(f"{name}.shared_gate", x)))
    return op("Add", routed, shared)


def route(builder: Builder, name: str, experts: Experts, x: str) -> tuple[str, str]:
    """The weights and indices of each token's experts. They are found in fp32, where ties are rare."""
    op, router = builder.op, experts.router
    logits = op("Cast", builder.linear(f"{name}.router", x), to=F32)
    if router.score == "sparse-mixer":
        shares, chosen = _sparse_mixer(builder, experts, logits)
    else:
        scores = op("Softmax", logits)
        scores = _within_best_groups(builder, experts, scores) if router.groups > 1 else scores
        shares, chosen = _top(builder, scores, experts.active)
    if router.renormalize:
        shares = op("Div", shares, op("ReduceSum", shares, builder.constant([1])))
    return builder.scaled(op("Cast", shares, to=builder.dtype), router.scale), chosen


def _within_best_groups(builder: Builder, experts: Experts, scores: str) -> str:
    """The scores, with -1 for the experts of the other groups."""
    op, router, last_axis = builder.op, experts.router, builder.constant([-1])
    grouped = builder.reshape(scores, [-1, router.groups, experts.count // router.groups])
    best, _ = _top(builder, grouped, 2 if router.group_score == "best-two" else 1)
    merits = op("ReduceSum", best, last_axis, keepdims=0)
    least = op("ReduceMin", _top(builder, merits, router.active_groups)[0], last_axis)
    is_active = op("Unsqueeze", op("GreaterOrEqual", merits, least), last_axis)
    return builder.reshape(op("Where", is_active, grouped, builder.constant(-1, F32)), [-1, experts.count])


def _sparse_mixer(builder: Builder, experts: Experts, logits: str) -> tuple[str, str]:
    op, margin = builder.op, builder.constant(2 * experts.router.mixer_epsilon, F32)
    (ranked, order), shares = _top(builder, logits, experts.count), []
    for pick in range(experts.active):
        left, best = builder.channels(ranked, pick, experts.count), builder.channels(ranked, pick, pick + 1)
        is_far = op("Greater", op("Sub", best, left), op("Mul", margin, op("Max", op("Abs", left), best)))
        near = op("Where", is_far, builder.constant(-np.inf, F32), left)
        shares.append(builder.channels(op("Softmax", near), 0, 1))
    return op("Concat", *shares, axis=1), builder.channels(order, 0, experts.active)


def _top(builder: Builder, x: str, count: int) -> tuple[str, str]:
    """The largest values along the last axis, and their indices."""
    values, indices = builder.graph.multi_op("TopK", x, builder.constant([count]), names=["", ""])
    return values, indices


def argsort(builder: Builder, vector: str) -> str:
    return builder.graph.multi_op("TopK", vector, builder.op("Shape", vector), names=["", ""], largest=0)[1]

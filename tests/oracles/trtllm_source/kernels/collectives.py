"""Tensor parallelism: each rank runs in a thread of its own, and they meet in the collectives."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from tensorrt_llm.functional import AllReduceFusionOp
from torch.nn import functional

from .products import fp4, static_fp8

_THREAD = threading.local()


def on_each_rank(function, ranks):
    """Return `function(rank)` of each rank, or raise the error of one that failed by itself."""
    barrier, shares = threading.Barrier(len(ranks), timeout=120), [None] * len(ranks)

    def run(index):
        vars(_THREAD).update(index=index, barrier=barrier, shares=shares)
        try:
            return function(ranks[index])
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(ranks)) as pool:
        runs = [pool.submit(run, index) for index in range(len(ranks))]
    for error in (each.exception() for each in runs):
        if error and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return [each.result() for each in runs]


def _exchanged(share):
    _THREAD.shares[_THREAD.index] = share.clone()
    _THREAD.barrier.wait()
    shares = list(_THREAD.shares)
    _THREAD.barrier.wait()
    return shares


def _all_reduce(input, residual, norm_weight, scale, bias, op, eps, **how):
    """The sum over the ranks, and whatever of the residual, the next norm and its quantiser is fused with it."""
    total = sum(_exchanged(input.float()))
    if op == AllReduceFusionOp.NONE:
        return [total.to(input.dtype)]
    total = total + residual
    if bias is not None:
        total += bias
    normed = functional.rms_norm(total, total.shape[-1:], norm_weight.float(), eps).to(input.dtype)
    match op:
        case AllReduceFusionOp.RESIDUAL_RMS_NORM:
            outputs = [normed]
        case AllReduceFusionOp.RESIDUAL_RMS_NORM_QUANT_FP8:
            outputs = [static_fp8(normed, scale)[0]]
        case AllReduceFusionOp.RESIDUAL_RMS_NORM_QUANT_NVFP4:
            outputs = fp4(normed, scale)
        case _:
            raise NotImplementedError(f"{op!r} has no stand-in.")
    return [*outputs, total.to(input.dtype)]


OPERATORS = {
    "allreduce": _all_reduce,
    "tunable_allreduce": _all_reduce,
    "allgather": lambda share, sizes, group: torch.cat(_exchanged(share)),
}
REPLACED = {
    "distributed.ops.get_allreduce_workspace": lambda mapping: None,
    "distributed.ops.MNNVLAllReduce.is_mnnvl": lambda mapping, dtype: False,
}

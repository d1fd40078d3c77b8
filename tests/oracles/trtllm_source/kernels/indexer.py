"""DeepSeek V3.2's sparse attention: the indexer that picks the keys, and the products that absorb kv_b_proj."""

import math

import torch
from tensorrt_llm._torch.modules.attention import MLA

from .products import in_blocks


def _picked_keys(indexer, metadata, hidden_states, q, k, k_scales, weights):
    """[query, pick]. An early query also picks later keys, which attention then masks."""
    scores = (torch.einsum("qhc,kc->qhk", q, k).relu() * weights[..., None]).sum(1)
    later = torch.ones(scores.shape, dtype=torch.bool).triu(1)
    return scores.masked_fill(later, -math.inf).topk(min(indexer.index_topk, len(k))).indices


def _block_products(x, weights, scales_of_x, scales, out):
    for head, values in enumerate(x):
        out[head] = values.float() @ in_blocks(weights[head], scales[head]).mT


OPERATORS = {
    "bmm_out": lambda a, b, out: out.copy_(a.float() @ b.float()),
    "fp8_batched_quantize_1x128_permute102": lambda x: (x.transpose(0, 1), None),
    "fp8_block_scaling_bmm_out": _block_products,
}
REPLACED = {
    "attention_backend.sparse.dsa.HAS_FAST_HADAMARD": False,  # The rotation only helps rounding.
    "attention_backend.sparse.dsa.fp8_utils.fp8_quantize_1x128_sf_transpose": (
        lambda x, use_ue8m0: (x.float(), torch.ones(len(x), 1))
    ),
    "attention_backend.sparse.dsa.Indexer._update_k_cache": lambda *arguments: None,
    "attention_backend.sparse.dsa.Indexer.sparse_attn_indexer": _picked_keys,
    # Its way for Blackwell, on every GPU. That for Hopper goes through the paged cache.
    "modules.attention.MLA.forward_context_dsa": lambda layer, *inputs, topk_indices: MLA.forward_absorption_context(
        layer, *inputs[:-1], latent_cache=inputs[-1], topk_indices=topk_indices
    ),
}

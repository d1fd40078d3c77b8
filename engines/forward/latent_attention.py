"""The arithmetic of `LatentAttention`."""

from __future__ import annotations

from ...canonical.parts.attention import Attention
from ...canonical.parts.latent_attention import LatentAttention
from ...tensors.arrays import join, repeat, split_columns
from ...tensors.dtypes import Array
from .attention import attend
from .functions import rotate
from .indexers import pick_tokens, sight_of
from .state import State
from .weights import Weights


def run_latent_attention(latent: LatentAttention, name: str, x: Array, weights: Weights, state: State) -> Array:
    def rotated(heads: Array) -> Array:
        return rotate(heads, latent.rope, state.positions[-len(x) :], state.length)

    if latent.q_rank:
        q_latent = weights.norm(f"{name}.q_latent_norm", latent.norm, weights.linear(f"{name}.q_down", x))
        queries = weights.linear(f"{name}.q_up", q_latent)
        if latent.indexer:
            state.picks = pick_tokens(latent.indexer, latent.rope, f"{name}.indexer", x, q_latent, weights, state)
    else:
        queries = weights.linear(f"{name}.q", x)
    q_plain, q_rotary = split_columns(queries.reshape(len(x), latent.heads, -1), [latent.plain_dim])
    queries = join([q_plain, rotated(q_rotary)], axis=-1)

    kv_latent, k_rotary = split_columns(weights.linear(f"{name}.kv_down", x), [latent.kv_rank])
    kv_latent = state.cached(f"{name}.latent", weights.norm(f"{name}.kv_latent_norm", latent.norm, kv_latent))
    k_rotary = state.cached(f"{name}.k_rotary", rotated(k_rotary[:, None]))
    expanded = weights.linear(f"{name}.kv_up", kv_latent).reshape(len(kv_latent), latent.heads, -1)
    k_plain, values = split_columns(expanded, [latent.plain_dim])
    keys = join([k_plain, repeat(k_rotary, latent.heads, axis=1)], axis=-1)

    as_plain = Attention(latent.heads, latent.heads, latent.head_dim, scale=latent.score_scale)
    sees = sight_of(state.picks, len(keys)) if latent.indexer or latent.reuses_picks else None
    return weights.linear(f"{name}.o", attend(as_plain, queries, keys, values, state.positions, sees=sees))

"""Meta's names for a model's tensors, which Mistral uses too."""

from __future__ import annotations

from ...families.naming import Naming
from ...families.naming.steps import InterleaveRope
from ..common.tensor_parallel import Slices

NAMES = Naming(
    {
        "embed": "tok_embeddings",
        "attn_norm": "attention_norm",
        "attn.q": "attention.wq",
        "attn.k": "attention.wk",
        "attn.v": "attention.wv",
        "attn.o": "attention.wo",
        "mlp_norm": "ffn_norm",
        "mlp.gate": "feed_forward.w1",
        "mlp.up": "feed_forward.w3",
        "mlp.down": "feed_forward.w2",
        "mlp.router": "feed_forward.gate",
        "mlp.experts.gate": "feed_forward.experts.{expert}.w1",
        "mlp.experts.up": "feed_forward.experts.{expert}.w3",
        "mlp.experts.down": "feed_forward.experts.{expert}.w2",
        "final_norm": "norm",
        "head": "output",
    },
    base="",
    steps=[InterleaveRope()],
    buffers=r"rope\.freqs",
)


def shares_head(slices: Slices) -> bool:
    """Whether the files store the embedding once, and give it the head's name as well."""
    embedding, head = NAMES.name_of("embed"), NAMES.name_of("head")
    return head in slices and slices[head] == slices.get(embedding)

"""torchtune's names, which only its saves during a run have."""

from __future__ import annotations

from ...families import Naming
from .dialect import Dialect

NAMES = Naming(
    {
        "embed": "tok_embeddings",
        "attn_norm.weight": "sa_norm.scale",
        "attn.q": "attn.q_proj",
        "attn.k": "attn.k_proj",
        "attn.v": "attn.v_proj",
        "attn.o": "attn.output_proj",
        "mlp_norm.weight": "mlp_norm.scale",
        "mlp.gate": "mlp.w1",
        "mlp.up": "mlp.w3",
        "mlp.down": "mlp.w2",
        "final_norm.weight": "norm.scale",
        "head": "output",
    },
    base="",
)

# Gemma 2 is left out: torchtune's converter swaps the norms before and after the MLP, so its names have two meanings.
DIALECT = Dialect(
    "torchtune",
    r"^layers\.\d+\.sa_norm\.scale$",
    [NAMES],
    adjacent_pairs={"llama": True, "mistral": True, "qwen2": False, "phi3": False},
)

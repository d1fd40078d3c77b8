"""metaseq's names for a model's tensors."""

from __future__ import annotations

from ...families.naming import QKV, Naming
from ...families.naming.steps import OffsetPositions

POSITION_OFFSET = 2
"""Position p reads row p + 2."""

NAMES = Naming(
    {
        "embed": "decoder.embed_tokens",
        "positions": "decoder.embed_positions",
        "project_in": "decoder.project_in_dim",
        "attn_norm": "self_attn_layer_norm",
        "attn.q": "self_attn.q_proj",
        "attn.k": "self_attn.k_proj",
        "attn.v": "self_attn.v_proj",
        "attn.o": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "mlp.up": "fc1",
        "mlp.down": "fc2",
        "final_norm": "decoder.layer_norm",
        "project_out": "decoder.project_out_dim",
        "head": "decoder.output_projection",
    },
    base="",
    layer="decoder.layers.{}.",
    steps=[OffsetPositions(POSITION_OFFSET)],
    fused_order=("attn.k", "attn.v", "attn.q"),  # whatever the name qkv_proj says
    buffers=r"decoder\.version",
)
FUSED = NAMES.having(dict.fromkeys(QKV, "self_attn.qkv_proj"))
"""For a model that was trained with tensor parallelism."""

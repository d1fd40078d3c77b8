"""OLMo 2, whose norms follow each sublayer, and whose q and k norms span all heads."""

from __future__ import annotations

from . import llama
from .base.family import Family

NAMES = llama.NAMES.having({"attn_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"})
NORMS = {
    "wiring.placement": "none",
    "wiring.output_norms": True,
    "attention.qk_norm": True,
    "attention.qk_norm_span": "all",
}

OLMO2 = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    llama.DEFAULTS | {"vocab_size": 50304, "rms_norm_eps": 1e-5},
    (*llama.DECODER, *llama.ATTENTION_BIAS),
    [NAMES],
    NORMS,
)

"""llama.cpp's names for tensors, and the forms in which its architectures want them."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.parts.mlp import XIELU
from ...families.naming import QKV, Naming
from ...families.naming.recurrent import NegativeExponential, with_tiled_value_heads
from ...families.naming.steps import Digits, InterleaveHeads, InterleaveRope, WholeNumbers
from ...tensors.dtypes import I32

_MATRICES = ("gate", "up", "down")

HALVES = Naming(
    {
        "embed": "token_embd",
        "embed_norm": "token_embd_norm",
        "positions": "position_embd",
        "final_norm": "output_norm",
        "head": "output",
        **dict.fromkeys(("attn_norm", "mamba_norm", "short_conv_norm", "delta_norm"), "attn_norm"),
        **{f"attn.{name}": f"attn_{name}" for name in ("q", "k", "v", "q_norm", "k_norm", "sinks")},
        "attn.o": "attn_output",
        "attn_out_norm": "post_attention_norm",
        "attn.q_down": "attn_q_a",
        "attn.q_latent_norm": "attn_q_a_norm",
        "attn.q_up": "attn_q_b",
        "attn.kv_down": "attn_kv_a_mqa",
        "attn.kv_latent_norm": "attn_kv_a_norm",
        "attn.kv_up": "attn_kv_b",
        "attn.head_gate": "attn_gate",
        "attn.indexer.q": "indexer.attn_q_b",
        "attn.indexer.k": "indexer.attn_k",
        "attn.indexer.q_norm": "indexer.q_norm",
        "attn.indexer.k_norm": "indexer.k_norm",
        "attn.indexer.head_weights": "indexer.proj",
        "mlp_norm": "ffn_norm",
        "mlp_out_norm": "post_ffw_norm",
        **{f"mlp.{name}": f"ffn_{name}" for name in _MATRICES},
        "mlp.router": "ffn_gate_inp",
        "mlp.selection": "exp_probs_b",
        **{f"mlp.experts.{name}.{end}": f"ffn_{name}_exps.{end}" for name in _MATRICES for end in ("weight", "bias")},
        **{f"mlp.shared.{name}": f"ffn_{name}_shexp" for name in _MATRICES},
        "mlp.shared_gate": "ffn_gate_inp_shexp",
        "mlp.to_latent": "ffn_latent_down",
        "mlp.from_latent": "ffn_latent_up",
        **{f"mamba.{name}": f"ssm_{name}" for name in ("in", "out")},
        "mamba.conv": "ssm_conv1d",
        "mamba.step": "ssm_dt",
        "mamba.decay.weight": "ssm_a",
        "mamba.skip.weight": "ssm_d",
        "mamba.gated_norm": "ssm_norm",
        "short_conv.in": "shortconv.in_proj",
        "short_conv.conv": "shortconv.conv",
        "short_conv.out": "shortconv.out_proj",
    },
    base="",
    layer="blk.{}.",
    steps=[NegativeExponential(("mamba.decay", "delta.decay"))],
)
"""For the architectures whose rope pairs the two halves of a head, or that have no rope."""
NEIGHBOURS = HALVES.having({}, InterleaveRope())
"""For those whose rope turns neighbouring rows together."""

WHOLE_EXPANSION = "attn.kv_up.weight"
"""Latent attention's expansion is stored as two stacks of heads, unless a naming has a place for this tensor."""

FUSED_QKV = dict.fromkeys(QKV, "attn_qkv")
FUSED_GATE = {"mlp.gate": "ffn_up"}
MLP_NORM_AS_POST_ATTENTION = {"mlp_norm": "post_attention_norm"}
XIELU_NUMBERS = {f"mlp.{number}.weight": f"xielu.{number}" for number in XIELU}
NGRAM_HASH = {
    "ngrams.multipliers.weight": "qwen4exp.ple.layer_multipliers",
    "ngrams.offsets.weight": "qwen4exp.ple.head_offsets",
    "ngrams.sizes.weight": "qwen4exp.ple.head_vocab_sizes",
}
"""These two are tensors in the model and keys in a file. Each tensor's name ends in that of its key."""

_BLOCK_INDEXER = {f"attn.indexer.{name}": f"indexer.{name}_proj" for name in "qk"}

_DELTA_NET = HALVES.having(
    {
        **MLP_NORM_AS_POST_ATTENTION,
        "attn.gate": "attn_q",
        **{f"delta.{name}": "attn_qkv" for name in "qkv"},
        "delta.gate": "attn_gate",
        "delta.step.bias": "ssm_dt.bias",
        "delta.decay.weight": "ssm_a",
        "delta.conv": "ssm_conv1d",
        "delta.gated_norm": "ssm_norm",
        "delta.out": "ssm_out",
    },
    InterleaveHeads("attn.q"),
)
QWEN3_NEXT = _DELTA_NET.having({"delta.beta": "ssm_ba", "delta.step": "ssm_ba"}, InterleaveHeads("delta.beta"))
QWEN35 = replace(_DELTA_NET.having({"delta.beta": "ssm_beta", "delta.step": "ssm_alpha"}), adapt=with_tiled_value_heads)

_GATED_STREAMS = {"attn": "hc_attn", "delta": "hc_attn", "mlp": "hc_ffn", "final": "output_hc"}
_OF_GATED_STREAMS = ("norm", "down", "up", "inject")
QWEN4 = QWEN35.having(
    {
        **{f"{op}_streams.{end}": f"{stem}_{end}" for op, stem in _GATED_STREAMS.items() for end in _OF_GATED_STREAMS},
        **_BLOCK_INDEXER,
        **NGRAM_HASH,
        "ngrams.table": "per_layer_token_embd",
        **{f"ngrams.{name}": f"ple_{name}" for name in ("key", "value")},
        **{f"ngrams.{name}_norm": f"ple_norm_{name}" for name in ("key", "query", "conv")},
        "ngrams.conv": "ple_conv1d",
    },
    Digits(),
)

GEMMA4 = HALVES.having(
    {
        "layer_inputs.table": "per_layer_token_embd",
        "layer_inputs.projection": "per_layer_model_proj",
        "layer_inputs.norm": "per_layer_proj_norm",
        "input.gate": "inp_gate",
        "input.out": "proj",
        "input_out_norm": "post_norm",
        "gain": "layer_output_scale",
        **{f"mlp.shared.{name}": f"ffn_{name}" for name in _MATRICES},
        "mlp.shared_norm": "ffn_norm",
        "mlp.shared_out_norm": "post_ffw_norm_1",
        "mlp.routed_norm": "pre_ffw_norm_2",
        "mlp.routed_out_norm": "post_ffw_norm_2",
        "mlp.router_norm.weight": "ffn_gate_inp.scale",
        "mlp.expert_scales.weight": "ffn_down_exps.scale",
    }
)

MINIMAX_M3 = HALVES.having(_BLOCK_INDEXER)

_STREAMS = {"attn_streams": "hc_attn", "mlp_streams": "hc_ffn", "final_streams": "output_hc"}
_OF_STREAMS = {"weight": "fn", "bias": "base", "scales.weight": "scale"}
_COMPRESSORS = {"attn.compressor": "attn_compressor", "attn.indexer.compressor": "indexer_compressor"}
_OF_A_COMPRESSOR = {"kv": "kv", "gate": "gate", "offsets": "ape", "norm": "norm"}
DEEPSEEK4 = HALVES.having(
    {
        **{f"{m}.{key}": f"{stem}_{end}.weight" for m, stem in _STREAMS.items() for key, end in _OF_STREAMS.items()},
        **{f"{m}.{key}": f"{stem}_{end}" for m, stem in _COMPRESSORS.items() for key, end in _OF_A_COMPRESSOR.items()},
        "attn.kv": "attn_kv",
        "attn.kv_norm": "attn_kv_a_norm",
        "attn.o_down": "attn_output_a",
        "attn.o": "attn_output_b",
        "mlp.choices": "ffn_gate_tid2eid",
    },
    WholeNumbers(I32),
)

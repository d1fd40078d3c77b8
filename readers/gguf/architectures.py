"""What llama.cpp computes for each architecture that weightcast models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...canonical.parts.attention import Attention
from ...canonical.parts.indexers import PooledIndexer
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.mlp import XIELU
from ...canonical.parts.short_conv import ShortConv
from ...canonical.parts.streams import GatedStreams
from ...families.naming import Naming
from ...families.naming.recurrent import with_tiled_value_heads
from ...families.naming.steps import Digits, InterleaveHeads, InterleaveRope
from . import gemma4, listed_layers, mixers, positions, qwen4, rules, sparse
from .file import Rule
from .names import DECAYS, NAMES
from .positions import LocalLayers, rope
from .routing import (
    dense_layers_first,
    ernie_layers,
    experts,
    latent_experts,
    mellum_routing,
    narrow_experts,
    routing,
    scores,
    shared_expert,
    sigmoid_in_glm_flash,
)
from .rules import optional, present


@dataclass(frozen=True)
class Architecture:
    family: str
    """The model type that such files are mostly made from."""
    rules: Sequence[Rule] = (rope,)
    """They follow `rules.sizes`."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """What no key says, by path: see `Draft`."""
    names: Naming = NAMES


ADJACENT = NAMES.having({}, InterleaveRope())
GATE_IN_UP = {"mlp.gate": "ffn_up"}
BLOCK_INDEXER = {"attn.indexer.q": "indexer.q_proj", "attn.indexer.k": "indexer.k_proj"}
POST_ATTENTION = NAMES.having({"mlp_norm": "post_attention_norm"})

OPTIONAL_BIASES = (present("attention.out_bias", "attn_output.bias"), present("mlp.bias", "ffn_up.bias"))
CLAMP = optional("attention.qkv_clip", "attention.clamp_kqv")
LOGIT_SCALE = optional("head.scale", "logit_scale")
GRANITE = (rules.granite_scales_and_rope, experts, shared_expert, *OPTIONAL_BIASES)
NEMOTRON_H = (mixers.mamba, mixers.one_op_in_each_layer, *OPTIONAL_BIASES)

QK_NORM = {"attention.qk_norm": True}
ACROSS_HEADS = QK_NORM | {"attention.qk_norm_span": "all"}
NORMS_AFTER_ROPE = QK_NORM | {"attention.qk_norm_after_rope": True}
NORMS_AFTER = {"wiring.placement": "none", "wiring.output_norms": True}
GELU = {"mlp.activation": "gelu-tanh"}
SANDWICH = GELU | {"wiring.output_norms": True}
RELU2 = {"mlp.activation": "relu2", "mlp.gated": False}
LAYER_NORM = {"norm.kind": "layer"}
NO_NORM_BIAS = LAYER_NORM | {"norm.bias": False}
PLAIN_GPT = LAYER_NORM | GELU | {"mlp.gated": False}
BIASES = {"attention.out_bias": True, "mlp.bias": True}
GPT = PLAIN_GPT | BIASES
PARALLEL = {"wiring.placement": "parallel"}
UNNORMALIZED = {"experts.router.renormalize": False}
SIGMOID = {"experts.router.score": "sigmoid"}
CLAMPED_GATE = {"mlp.activation": "quick-gelu", "mlp.limit": 7.0, "mlp.up_offset": 1.0}
DEEPSEEK = (mixers.latent_attention, narrow_experts, routing, dense_layers_first(LatentAttention))

_GPT2 = Architecture("gpt2", (), GPT | {"embedding.learned_positions": True})
_GATED_QUERIES = POST_ATTENTION.having({}, InterleaveHeads("attn.q"))
_QWEN35 = Architecture(
    "qwen3_5_text",
    (rope, mixers.delta_net),
    QK_NORM | {"attention.gated": True},
    replace(_GATED_QUERIES, adapt=with_tiled_value_heads),
)
_QWEN35_MOE = Architecture(
    "qwen3_5_moe_text",
    (narrow_experts, shared_expert, *_QWEN35.rules),
    {**_QWEN35.fixed, "experts.shared_gate": True},
    _QWEN35.names,
)
_NEMOTRON_H = Architecture("nemotron_h", NEMOTRON_H, RELU2, NAMES.having({"mlp_norm": "attn_norm"}))

ARCHITECTURES = {
    "llama": Architecture("llama", (rope, experts, *OPTIONAL_BIASES), names=ADJACENT),
    "mistral3": Architecture("ministral3", (positions.rope_and_temperature, experts, *OPTIONAL_BIASES), names=ADJACENT),
    "arcee": Architecture("arcee", fixed=RELU2, names=ADJACENT),
    "smollm3": Architecture("smollm3", (positions.rope_but_in_every_fourth,), names=ADJACENT),
    "llama4": Architecture(
        "llama4_text",
        (narrow_experts, rules.llama4),
        UNNORMALIZED | SIGMOID | {"experts.router.weighs_inputs": True},
        ADJACENT,
    ),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", fixed=QK_NORM),
    "qwen2moe": Architecture(
        "qwen2_moe", (rope, narrow_experts, shared_expert), UNNORMALIZED | {"experts.shared_gate": True}
    ),
    "qwen3moe": Architecture("qwen3_moe", (rope, narrow_experts), QK_NORM),
    "qwen3vl": Architecture("qwen3_vl_text", fixed=QK_NORM),
    "qwen3vlmoe": Architecture("qwen3_vl_moe_text", (rope, narrow_experts), QK_NORM),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35_MOE,
    "qwen3next": replace(
        _QWEN35_MOE,
        family="qwen3_next",
        names=_GATED_QUERIES.having({"delta.beta": "ssm_ba", "delta.step": "ssm_ba"}, InterleaveHeads("delta.beta")),
    ),
    "qwen4exp": Architecture(
        "qwen4_exp_text",
        (*_QWEN35_MOE.rules, qwen4.streams_and_indexer, qwen4.ngram_embedding),
        {**_QWEN35_MOE.fixed, "delta.sigmoid_gate": True, "attention.indexer": PooledIndexer, "final_norm": False}
        | {"wiring.placement": "none", "wiring.streams": GatedStreams, "head.streams": GatedStreams},
        replace(_QWEN35.names.having(BLOCK_INDEXER), steps=[DECAYS, InterleaveHeads("attn.q"), Digits()]),
    ),
    "gemma": Architecture("gemma", (rope, rules.gemma_scales()), GELU),
    "gemma2": Architecture(
        "gemma2", (LocalLayers(2, usual_window=4096), rules.gemma_scales(46), rules.gemma2_soft_caps), SANDWICH
    ),
    "gemma3": Architecture(
        "gemma3_text",
        (
            LocalLayers(6, positions.local_rope_of_its_own),
            rules.gemma_scales(62),
            optional("head.soft_cap", "final_logit_softcapping"),
        ),
        SANDWICH | QK_NORM,
    ),
    "gemma4": Architecture(
        "gemma4_text",
        (gemma4.attention, gemma4.layers, rules.gemma_scales(), optional("head.soft_cap", "final_logit_softcapping")),
        SANDWICH | QK_NORM | {"attention.scale": 1.0, "attention.v_norm.gain": False},
        replace(
            NAMES.having({f"mlp.shared.{name}": f"ffn_{name}" for name in ("gate", "up", "down")}),
            adapt=gemma4.without_unread_keys,
        ),
    ),
    "gpt2": _GPT2,
    "starcoder": replace(_GPT2, family="gpt_bigcode"),
    "starcoder2": Architecture("starcoder2", fixed=GPT),
    "gptneox": Architecture("gpt_neox", (rope, rules.parallel_residual), GPT),
    "falcon": Architecture(
        "falcon", (rope, rules.placement_by("attn_norm_2.weight", "parallel-own-norms", "parallel")), PLAIN_GPT
    ),
    "bloom": Architecture("bloom", (), GPT | {"attention.alibi": True, "embedding.norm": True}),
    "mpt": Architecture(
        "mpt", (positions.optional_alibi, CLAMP, present("norm.bias", "attn_norm.bias"), *OPTIONAL_BIASES), PLAIN_GPT
    ),
    "phi2": Architecture("phi", fixed=GPT | PARALLEL | {"head.bias": True}),
    "phi3": Architecture("phi3", names=NAMES.having(GATE_IN_UP)),
    "nemotron": Architecture("nemotron", (rope, *OPTIONAL_BIASES), LAYER_NORM | RELU2),
    "command-r": Architecture("cohere", (rope, LOGIT_SCALE, rules.cohere_qk_norms), NO_NORM_BIAS | PARALLEL, ADJACENT),
    "cohere2": Architecture(
        "cohere2", (LocalLayers(4, positions.local_rope_only), LOGIT_SCALE), NO_NORM_BIAS | PARALLEL, ADJACENT
    ),
    "stablelm": Architecture(
        "stablelm",
        (rope, rules.stablelm_qk_norms, rules.placement_by("ffn_norm.weight", "pre", "parallel")),
        LAYER_NORM,
    ),
    "dbrx": Architecture("dbrx", (rope, experts, CLAMP), NO_NORM_BIAS, NAMES.having({"mlp_norm": "attn_output_norm"})),
    "olmo": Architecture("olmo", (rope, CLAMP), NO_NORM_BIAS | {"norm.gain": False}, ADJACENT),
    "olmo2": Architecture("olmo2", (LocalLayers(4, positions.local_rope_unscaled),), NORMS_AFTER | ACROSS_HEADS),
    "olmoe": Architecture("olmoe", (rope, experts), UNNORMALIZED | ACROSS_HEADS),
    "exaone4": Architecture("exaone4", (positions.exaone4_positions,), NORMS_AFTER | QK_NORM),
    "chatglm": Architecture("glm", names=ADJACENT.having(GATE_IN_UP)),
    "glm4": Architecture("glm4", fixed={"wiring.output_norms": True}, names=ADJACENT.having(GATE_IN_UP)),
    "glm4moe": Architecture(
        "glm4_moe",
        (
            *(rope, narrow_experts, routing, dense_layers_first(Attention)),
            present("attention.qk_norm", "attn_q_norm.weight"),
        ),
        SIGMOID,
        POST_ATTENTION,
    ),
    "deepseek2": Architecture("deepseek_v3", (sigmoid_in_glm_flash, *DEEPSEEK), names=ADJACENT),
    "deepseek32": Architecture(
        "deepseek_v32",
        (*DEEPSEEK, sparse.indexer),
        {"latent.indexer": True},
        NAMES.having({}, InterleaveRope(but="attn.indexer.")),
    ),
    "glm-dsa": Architecture(
        "glm_moe_dsa",
        (*DEEPSEEK, sparse.indexer, sparse.glm_layers),
        SIGMOID,
        replace(ADJACENT, adapt=sparse.without_unused_indexers),
    ),
    "deepseek4": Architecture(
        "deepseek_v4",
        (sparse.compressed_attention, sparse.indexer, narrow_experts, routing, sparse.v4_layers),
        {"wiring.streams": True, "head.streams": True},
        NAMES.having({"attn.o": "attn_output_b"}),
    ),
    "minimax-m2": Architecture("minimax_m2", (rope, experts, scores), ACROSS_HEADS),
    "minimax-m3": Architecture(
        "minimax_m3_vl_text",
        (rope, narrow_experts, routing, dense_layers_first(Attention), sparse.block_indexer),
        QK_NORM | CLAMPED_GATE,
        NAMES.having(BLOCK_INDEXER),
    ),
    "mimo2": Architecture(
        "mimo_v2_flash",
        (
            *(listed_layers.mimo_attention, narrow_experts, listed_layers.experts_by_tensors),
            present("experts.router.selection_bias", "exp_probs_b.bias"),
        ),
        SIGMOID,
    ),
    "step35": Architecture(
        "step3p5",
        (
            *(listed_layers.step_attention, narrow_experts, shared_expert, routing),
            *(listed_layers.experts_by_tensors, listed_layers.step_limits),
        ),
        SIGMOID,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        (LocalLayers(2), narrow_experts),
        BIASES | CLAMPED_GATE | {"attention.sinks": True, "experts.router.bias": True},
        POST_ATTENTION,
    ),
    "seed_oss": Architecture("seed_oss", (rope, optional("attention.scale", "attention.scale")), names=POST_ATTENTION),
    "ernie4_5": Architecture("ernie4_5", names=ADJACENT),
    "ernie4_5-moe": Architecture("ernie4_5_moe", (rope, narrow_experts, shared_expert, ernie_layers), names=ADJACENT),
    "jais2": Architecture("jais2", fixed=LAYER_NORM | RELU2 | BIASES),
    "minicpm3": Architecture("minicpm3", (mixers.expanded_latent_attention, rules.minicpm3_scales)),
    "apertus": Architecture(
        "apertus",
        (rope, rules.xielu, present("attention.out_bias", "attn_output.bias")),
        QK_NORM | {"mlp.gated": False, "mlp.activation": "xielu"},
        NAMES.having({f"mlp.{number}": number for number in XIELU}),
    ),
    "hunyuan-dense": Architecture("hunyuan_v1_dense", fixed=NORMS_AFTER_ROPE),
    "hunyuan-moe": Architecture("hunyuan_v1_moe", (rope, experts, shared_expert), NORMS_AFTER_ROPE),
    "exaone-moe": Architecture(
        "exaone_moe",
        (LocalLayers(4, positions.local_rope_only), narrow_experts, routing, dense_layers_first(Attention)),
        QK_NORM,
    ),
    "afmoe": Architecture(
        "afmoe",
        (
            *(LocalLayers(4), positions.rope_but_in_every_fourth, rules.gemma_scales()),
            *(narrow_experts, routing, dense_layers_first(Attention)),
        ),
        QK_NORM | SIGMOID | {"attention.gated": True, "wiring.output_norms": True},
        NAMES.having({"attn.gate": "attn_gate"}),
    ),
    "mellum": Architecture(
        "mellum", (LocalLayers(4, positions.local_rope_unscaled_with_its_base), narrow_experts, mellum_routing), QK_NORM
    ),
    "cohere2moe": Architecture(
        "cohere2_moe",
        (narrow_experts, routing, dense_layers_first(Attention), rules.cohere2_moe, LOGIT_SCALE),
        PARALLEL | SIGMOID,
        ADJACENT,
    ),
    "granite": Architecture("granite", GRANITE, names=ADJACENT),
    "granitemoe": Architecture("granitemoe", GRANITE, names=ADJACENT),
    "granitehybrid": Architecture(
        "granitemoehybrid", (*GRANITE, mixers.mamba, mixers.attention_or(Mamba2)), names=ADJACENT
    ),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": replace(
        _NEMOTRON_H, rules=(narrow_experts, shared_expert, routing, latent_experts, *NEMOTRON_H), fixed=RELU2 | SIGMOID
    ),
    "lfm2": Architecture(
        "lfm2",
        (rope, mixers.short_conv, mixers.attention_or(ShortConv)),
        QK_NORM,
        NAMES.having({"final_norm": "token_embd_norm"}),
    ),
}

"""llama.cpp's architectures, as its model files compute them. Where several fit a model, the first is taken."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.mlp import Mlp
from ...families.naming.steps import InterleaveRope, RowForEachHead
from . import gemma4, listed_layers, qwen4, rules, sparse
from .architecture import Architecture
from .names import (
    DEEPSEEK4,
    FUSED_GATE,
    FUSED_QKV,
    GEMMA4,
    HALVES,
    MINIMAX_M3,
    MLP_NORM_AS_POST_ATTENTION,
    NEIGHBOURS,
    QWEN3_NEXT,
    QWEN4,
    QWEN35,
    WHOLE_EXPANSION,
    XIELU_NUMBERS,
)
from .positions import Positions
from .rope import Scalings
from .rules import holds, key

FUSED = HALVES.having(FUSED_QKV)
WITH_DIVISORS = Positions(scalings=Scalings(divisors=True))

ANY_HEADS = {"head-size", "qkv-bias"}
LLAMA_OPTIONS = ANY_HEADS | {"output-bias"}
BIASES = {"qkv-bias", "output-bias", "mlp-bias"}
GPT = {"layer-norm", "ungated-mlp", "gelu-tanh"}
GEMMA = {"embedding-scale", "gelu-tanh"}
PARALLEL, OWN_NORMS = {"parallel-block"}, {"parallel-block", "parallel-norms"}
BARE_LAYER_NORM = {"layer-norm", "no-norm-bias"}
NORMS_AFTER = {"no-input-norm", "output-norms", "qk-norm"}
SHARED_EXPERTS = {"experts", "shared-experts"}
ROUTING = {"unnormalized-experts", "routing-scale", "grouped-routing"}
SIGMOID = {"sigmoid-routing", "selection-bias"}
CLAMPED_GATE = {"quick-gelu", "mlp-limit", "mlp-up-offset"}
GRANITE_OPTIONS = LLAMA_OPTIONS | {"embedding-scale", "attention-scale", "residual-scale", "logit-scale", "no-rope"}


def _not_every_fourth(layer: int, is_local: bool) -> bool:
    return (layer + 1) % 4 != 0


def _if_local(layer: int, is_local: bool) -> bool:
    return is_local


_LLAMA = Architecture("llama", NEIGHBOURS, takes=LLAMA_OPTIONS | {"mlp-bias"}, positions=WITH_DIVISORS)
LLAMAS = (
    _LLAMA,
    replace(_LLAMA, needs={"experts"}, takes=LLAMA_OPTIONS),
    replace(
        _LLAMA,
        name="mistral3",
        needs={"query-temperature"},
        positions=Positions(scalings=Scalings(divisors=True, betas=True)),
        rules=[rules.query_temperature],
    ),
    Architecture("arcee", NEIGHBOURS, {"ungated-mlp", "relu2"}, ANY_HEADS, positions=WITH_DIVISORS),
    Architecture("smollm3", NEIGHBOURS, {"no-rope"}, ANY_HEADS, positions=Positions(has_rope=_not_every_fourth)),
    Architecture(
        "llama4",
        NEIGHBOURS,
        SHARED_EXPERTS | {"sigmoid-routing", "unnormalized-experts", "weighted-expert-inputs", "chunked-attention"},
        ANY_HEADS | {"no-rope", "query-temperature", "qk-norm", "no-norm-gain"},
        positions=replace(WITH_DIVISORS, has_rope=_not_every_fourth),
        layers=rules.llama4_layers,
        rules=[rules.llama4_attention],
        by_layer=("chunk", "temperature", "qk_norm"),
    ),
)

_QWEN35 = Architecture(
    "qwen35",
    QWEN35,
    {"delta-net", "qk-norm", "attention-gate"},
    {"head-size", "partial-rotary"},
    layers=rules.delta_net_layers,
    rules=[rules.rope_sections],
    families=["qwen3_5_text", "qwen3_5_moe_text"],
)
_QWEN35_MOE = replace(_QWEN35, name="qwen35moe", needs=_QWEN35.needs | SHARED_EXPERTS | {"shared-expert-gate"})
_QWEN3_VL = Architecture(
    "qwen3vl",
    needs={"qk-norm"},
    takes=ANY_HEADS,
    rules=[rules.rope_sections],
    projector_keys=rules.deepstack_layers,
    families=["qwen3_vl_text"],
)
QWENS = (
    Architecture("qwen2", needs={"qkv-bias"}, families=["mimo"]),
    Architecture("qwen3", needs={"qk-norm"}, takes=ANY_HEADS),
    Architecture(
        "qwen2moe",
        needs=SHARED_EXPERTS | {"shared-expert-gate", "unnormalized-experts"},
        takes={"qkv-bias"},
        head="own",
    ),
    Architecture("qwen3moe", needs={"qk-norm", "experts"}, takes=ANY_HEADS),
    _QWEN3_VL,
    replace(_QWEN3_VL, name="qwen3vlmoe", needs={"qk-norm", "experts"}, families=["qwen3_vl_moe_text"]),
    replace(_QWEN35_MOE, name="qwen3next", names=QWEN3_NEXT, rules=(), families=()),
    _QWEN35,
    _QWEN35_MOE,
    replace(
        _QWEN35_MOE,
        name="qwen4exp",
        names=QWEN4,
        needs=_QWEN35_MOE.needs
        | {"hyper-connections", "merged-streams", "gated-streams", "no-input-norm", "no-final-norm"}
        | {"block-sparse-attention", "pooled-indexer", "delta-sigmoid-gate"},
        takes=_QWEN35.takes | {"ngram-embedding", "other-sublayers"},
        rules=[rules.rope_sections, qwen4.streams_and_indexer, qwen4.ngram_embedding],
        common=qwen4.without_ngrams,
        projector_keys=qwen4.image_token,
        families=["qwen4_exp_text", "qwen4_moe_text", "qwen4_text"],
    ),
)

_GEMMA4 = Architecture(
    "gemma4",
    GEMMA4,
    GEMMA | {"output-norms", "qk-norm", "v-norm", "no-norm-gain", "attention-scale"},
    {"head-size", "logit-soft-cap", "proportional-rope", "v-from-k", "shared-kv", "layer-gain"}
    | {"layer-inputs", "layer-input-gate", "other-sublayers", "no-input-norm"},
    positions=gemma4.attention,
    layers=gemma4.layers,
    by_layer=gemma4.BY_LAYER,
)
GEMMAS = (
    Architecture("gemma", needs=GEMMA, takes=ANY_HEADS, head="tied", rules=[rules.gemma_scales()]),
    Architecture(
        "gemma2",
        needs=GEMMA | {"output-norms", "attention-soft-cap", "logit-soft-cap"},
        takes=ANY_HEADS | {"attention-scale"},
        head="tied",
        positions=Positions(period=2, always_local=True),
        rules=[rules.gemma_scales(46)],
    ),
    Architecture(
        "gemma3",
        needs=GEMMA | {"output-norms", "qk-norm"},
        takes=ANY_HEADS | {"attention-scale", "logit-soft-cap"},
        positions=Positions(period=6, local_rope="own"),
        rules=[rules.gemma_scales(62)],
    ),
    _GEMMA4,
    replace(_GEMMA4, needs=_GEMMA4.needs | SHARED_EXPERTS | {"expert-branch-norms", "router-norm", "expert-scales"}),
)

_GPT2 = Architecture("gpt2", FUSED, GPT | BIASES | {"learned-positions", "no-rope"})
_NEOX = Architecture(
    "gptneox",
    FUSED,
    GPT | BIASES,
    {"partial-rotary"},
    head="own",
    rules=[key("use_parallel_residual", lambda config: config.layers[0].parallel)],
    families=["gpt_neox"],
)
GPTS = (
    _GPT2,
    replace(_GPT2, name="starcoder", families=["gpt_bigcode"]),
    _NEOX,
    replace(_NEOX, needs=GPT | BIASES | OWN_NORMS),
    Architecture("starcoder2", needs=GPT | BIASES),
    Architecture("phi2", needs=GPT | BIASES | PARALLEL | {"head-bias"}, takes={"partial-rotary"}, head="own"),
    Architecture("falcon", FUSED, GPT | PARALLEL),
    Architecture("falcon", FUSED.having({"attn_norm": "attn_norm_2", "mlp_norm": "attn_norm"}), GPT | OWN_NORMS),
    Architecture("bloom", FUSED, GPT | BIASES | {"alibi", "no-rope", "embedding-norm"}),
    Architecture("mpt", FUSED, GPT | {"alibi", "no-rope"}, BIASES | {"no-norm-bias", "alibi-max-bias", "qkv-clip"}),
    Architecture(
        "nemotron",
        needs={"layer-norm", "ungated-mlp", "relu2"},
        takes=BIASES | {"partial-rotary"},
        head="own",
    ),
)

_COMMAND_R = Architecture(
    "command-r",
    NEIGHBOURS.having({}, RowForEachHead()),
    BARE_LAYER_NORM | PARALLEL,
    {"qkv-bias", "logit-scale"},
    head="tied",
    rules=[key("logit_scale", lambda config: float(config.head.scale))],
)
_Q_NORMS_FROM_64_LAYERS = holds(
    lambda config: (len(config.layers) >= 64) == bool(config.first(Attention).qk_norm),
    "has q and k norms in models of 64 layers or more, and in no others",
)
_COHERE = replace(_COMMAND_R, rules=[*_COMMAND_R.rules, _Q_NORMS_FROM_64_LAYERS])
WITH_LAYER_NORM = (
    _COHERE,
    replace(_COHERE, needs=_COHERE.needs | {"qk-norm", "qk-norm-for-each-head"}),
    replace(
        _COMMAND_R,
        name="cohere2",
        needs=_COMMAND_R.needs | {"no-rope"},
        positions=Positions(period=4, always_local=True, has_rope=_if_local),
    ),
    Architecture(
        "stablelm",
        HALVES.having({}, RowForEachHead()),
        needs={"layer-norm"},
        takes=PARALLEL | {"qkv-bias", "partial-rotary", "qk-norm", "qk-norm-for-each-head", "no-norm-bias"},
        head="own",
        rules=[rules.stablelm_norms],
        by_layer=["qk_norm"],
    ),
    Architecture("olmo", NEIGHBOURS, BARE_LAYER_NORM | {"no-norm-gain"}, {"qkv-bias", "qkv-clip"}),
    Architecture(
        "dbrx",
        FUSED.having({"mlp_norm": "attn_output_norm"}),
        BARE_LAYER_NORM | {"experts"},
        {"qkv-clip"},
        head="own",
        rules=[key("attention.clamp_kqv", lambda config: float(config.first(Attention).qkv_clip or 0))],
    ),
)

_EXAONE4 = Architecture("exaone4", needs=NORMS_AFTER, takes={"qkv-bias"}, positions=WITH_DIVISORS)
_WINDOWS_AT_64_LAYERS = holds(
    lambda config: (len(config.layers) == 64) == any(not each.rope for each in config.find_all(Attention)),
    "has sliding windows, and layers without rope, in models of 64 layers and in no others",
)
WITH_NORMS_AFTER = (
    Architecture(
        "olmo2",
        needs=NORMS_AFTER | {"qk-norm-across-heads"},
        takes={"qkv-bias"},
        head="own",
        positions=Positions(period=4, local_rope="unscaled"),
    ),
    replace(_EXAONE4, rules=[_WINDOWS_AT_64_LAYERS]),
    replace(
        _EXAONE4,
        needs=NORMS_AFTER | {"no-rope"},
        positions=replace(WITH_DIVISORS, period=4, always_local=True, has_rope=_if_local),
        rules=[_WINDOWS_AT_64_LAYERS],
    ),
)

WITH_FUSED_GATE = (
    Architecture(
        "phi3",
        FUSED.having(FUSED_GATE),
        takes={"partial-rotary"},
        positions=Positions(scalings=Scalings(longrope=True)),
    ),
    Architecture("chatglm", NEIGHBOURS.having(FUSED_GATE), {"partial-rotary"}, {"qkv-bias"}, families=["glm"]),
    Architecture("glm4", NEIGHBOURS.having(FUSED_GATE), {"output-norms"}, ANY_HEADS | {"partial-rotary"}),
)

_GRANITE = Architecture(
    "granite", NEIGHBOURS, takes=GRANITE_OPTIONS | {"mlp-bias"}, positions=WITH_DIVISORS, rules=[rules.granite_scales]
)
_GRANITE_MOE = replace(_GRANITE, name="granitemoe", needs={"experts"}, takes=GRANITE_OPTIONS | {"shared-experts"})
GRANITES = (
    _GRANITE,
    _GRANITE_MOE,
    *(
        replace(
            each, name="granitehybrid", needs=each.needs | {"mamba2"}, layers=rules.mixers_differ, positions=Positions()
        )
        for each in (_GRANITE, _GRANITE_MOE)
    ),
)

_KV_HEAD_FOR_EACH = holds(
    lambda c: c.first(Attention).kv_heads == c.first(Attention).heads, "has a kv head for each head"
)
_LIMIT_OF_7 = holds(lambda c: (c.first(Mlp).limit, c.first(Mlp).up_offset) == (7, 1), "has a swiglu_limit of 7")
WITH_EXPERTS = (
    Architecture(
        "olmoe",
        needs={"experts", "unnormalized-experts", "qk-norm", "qk-norm-across-heads"},
        takes={"qkv-bias"},
        head="own",
        rules=[_KV_HEAD_FOR_EACH],
    ),
    Architecture(
        "deepseek2",
        NEIGHBOURS,
        SHARED_EXPERTS | {"latent-attention"},
        ROUTING | SIGMOID,
        layers=rules.dense_layers_first,
        rules=[rules.lite_queries, rules.latent_attention],
    ),
    Architecture(
        "glm4moe",
        HALVES.having(MLP_NORM_AS_POST_ATTENTION),
        SHARED_EXPERTS | SIGMOID,
        ANY_HEADS | ROUTING | {"partial-rotary", "qk-norm"},
        layers=rules.dense_layers_first,
    ),
    Architecture(
        "gpt-oss",
        HALVES.having(MLP_NORM_AS_POST_ATTENTION),
        BIASES | CLAMPED_GATE | {"experts", "router-bias", "attention-sinks"},
        {"head-size"},
        head="own",
        positions=Positions(period=2, always_local=True),
        rules=[_LIMIT_OF_7],
    ),
    Architecture(
        "minimax-m2",
        needs=SIGMOID | {"experts", "qk-norm", "qk-norm-across-heads"},
        takes=ANY_HEADS | {"partial-rotary"},
        head="own",
    ),
    Architecture(
        "mimo2",
        needs=SIGMOID | {"experts"},
        takes={"head-size", "partial-rotary", "attention-sinks", "value-head-size", "value-scale", "grouped-routing"},
        head="own",
        positions=listed_layers.mimo_attention,
        layers=listed_layers.any_layers,
        by_layer=listed_layers.BY_LAYER,
    ),
    Architecture(
        "step35",
        needs=SHARED_EXPERTS | SIGMOID | {"qk-norm", "attention-head-gate"},
        takes=ANY_HEADS | ROUTING | {"partial-rotary", "mlp-limit", "mlp-activation-limit"},
        head="own",
        positions=listed_layers.step_attention,
        layers=listed_layers.any_layers,
        rules=[listed_layers.step_limits],
        by_layer=listed_layers.BY_LAYER,
        common=listed_layers.without_limits,
    ),
)

_DEEPSEEK32 = Architecture(
    "deepseek32",
    HALVES.having({}, InterleaveRope(but="attn.indexer.")),
    SHARED_EXPERTS | SIGMOID | {"latent-attention", "sparse-attention"},
    ROUTING,
    layers=rules.dense_layers_first,
    rules=[rules.latent_attention, sparse.indexer, sparse.sparse_in_every_layer],
    common=sparse.without_indexers,
)
WITH_INDEXERS = (
    replace(_DEEPSEEK32, rules=[*_DEEPSEEK32.rules, sparse.deepseek32_magnitude]),
    replace(
        _DEEPSEEK32,
        name="glm-dsa",
        names=NEIGHBOURS,
        takes=ROUTING | {"reused-picks"},
        rules=[*_DEEPSEEK32.rules, sparse.glm_layers],
        families=["glm_moe_dsa"],
    ),
    Architecture(
        "deepseek4",
        DEEPSEEK4,
        SHARED_EXPERTS | {"compressed-attention", "hyper-connections", "merged-streams", "sqrt-softplus-routing"},
        {"routing-scale", "unnormalized-experts", "selection-bias", "routing-by-token", "mlp-limit"},
        head="own",
        positions=sparse.compressed_attention,
        rules=[rules.dense_layers_first, sparse.indexer, sparse.v4_layers],
        common=sparse.without_kinds_of_layer,
    ),
    Architecture(
        "minimax-m3",
        MINIMAX_M3,
        SHARED_EXPERTS | SIGMOID | CLAMPED_GATE | {"qk-norm", "block-sparse-attention"},
        ANY_HEADS | ROUTING | {"partial-rotary"},
        head="own",
        layers=rules.dense_layers_first,
        rules=[_LIMIT_OF_7, sparse.block_indexer],
        common=sparse.without_indexers,
    ),
)

_NEMOTRON_H = Architecture(
    "nemotron_h",
    HALVES.having({"mlp_norm": "attn_norm"}),
    {"mamba2", "other-sublayers", "no-rope", "ungated-mlp", "relu2"},
    LLAMA_OPTIONS | {"mlp-bias"},
    layers=rules.one_op_in_each_layer,
)
HYBRIDS = (
    _NEMOTRON_H,
    replace(
        _NEMOTRON_H,
        name="nemotron_h_moe",
        needs=_NEMOTRON_H.needs | SHARED_EXPERTS | SIGMOID,
        takes=LLAMA_OPTIONS | ROUTING | {"latent-experts"},
    ),
    Architecture(
        "lfm2", HALVES.having({"final_norm": "token_embd_norm"}), {"short-conv", "qk-norm"}, layers=rules.mixers_differ
    ),
)

_HUNYUAN = Architecture(
    "hunyuan-dense", needs={"qk-norm", "qk-norm-after-rope"}, takes=ANY_HEADS, families=["hunyuan_v1_dense"]
)
_COHERE2_MOE = Architecture(
    "cohere2moe",
    NEIGHBOURS,
    PARALLEL | {"experts"},
    ANY_HEADS
    | {
        "logit-scale",
        "no-rope",
        "sigmoid-routing",
        "unnormalized-experts",
        "shared-experts",
        "averaged-shared-experts",
    },
    positions=listed_layers.cohere_attention,
    layers=rules.dense_layers_first,
    rules=[*_COMMAND_R.rules, rules.averaged_shared_experts],
)
OTHERS = (
    Architecture("seed_oss", HALVES.having(MLP_NORM_AS_POST_ATTENTION), takes=ANY_HEADS),
    Architecture("ernie4_5", NEIGHBOURS, takes=ANY_HEADS),
    Architecture(
        "ernie4_5-moe",
        NEIGHBOURS,
        {"experts", "selection-bias"},
        ANY_HEADS | {"shared-experts"},
        layers=rules.dense_layers_first,
        rules=[key("interleave_moe_layer_step", lambda config: 1)],
    ),
    Architecture("jais2", needs=BIASES | {"layer-norm", "ungated-mlp", "relu2"}, rules=[_KV_HEAD_FOR_EACH]),
    Architecture(
        "deepseek2",
        NEIGHBOURS,
        {"latent-attention"},
        rules=[rules.no_experts, rules.lite_queries, rules.latent_attention],
    ),
    Architecture(
        "minicpm3",
        HALVES.having({WHOLE_EXPANSION: "attn_kv_b.weight"}),
        needs={"latent-attention", "embedding-scale", "residual-scale"},
        takes={"logit-scale"},
        rules=[rules.minicpm3],
    ),
    Architecture(
        "apertus",
        HALVES.having(XIELU_NUMBERS),
        {"qk-norm", "ungated-mlp", "xielu"},
        {"head-size"},
        head="own",
        positions=WITH_DIVISORS,
    ),
    _HUNYUAN,
    replace(
        _HUNYUAN,
        name="hunyuan-moe",
        needs=_HUNYUAN.needs | SHARED_EXPERTS,
        rules=[holds(lambda c: c.first(Experts).shared == c.first(Experts).expert, "has experts of one width")],
        families=(),
    ),
    Architecture(
        "exaone-moe",
        needs=SHARED_EXPERTS | SIGMOID | {"qk-norm", "no-rope"},
        takes=ANY_HEADS | ROUTING,
        head="own",
        positions=Positions(period=4, always_local=True, has_rope=_if_local),
        layers=rules.dense_layers_first,
    ),
    Architecture(
        "afmoe",
        HALVES.having({"attn.gate": "attn_gate"}),
        SHARED_EXPERTS | SIGMOID | {"qk-norm", "no-rope", "attention-gate", "output-norms", "embedding-scale"},
        ROUTING | {"head-size"},
        positions=Positions(period=4, always_local=True, has_rope=_not_every_fourth),
        layers=rules.dense_layers_first,
        rules=[rules.gemma_scales()],
    ),
    Architecture(
        "mellum",
        needs={"qk-norm", "experts"},
        takes=ANY_HEADS,
        head="own",
        positions=Positions(period=4, local_rope="own"),
    ),
    _COHERE2_MOE,
    replace(_COHERE2_MOE, needs=_COHERE2_MOE.needs | BARE_LAYER_NORM),
)

ARCHITECTURES: tuple[Architecture, ...] = (
    *LLAMAS,
    *QWENS,
    *GEMMAS,
    *GPTS,
    *WITH_LAYER_NORM,
    *WITH_NORMS_AFTER,
    *WITH_FUSED_GATE,
    *GRANITES,
    *WITH_EXPERTS,
    *WITH_INDEXERS,
    *HYBRIDS,
    *OTHERS,
)

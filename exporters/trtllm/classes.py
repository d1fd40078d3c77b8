"""TensorRT-LLM's model classes. One that serves unlike kinds of model is declared once for each."""

from __future__ import annotations

from dataclasses import replace

from . import gemma, keys, objections
from .architecture import Architecture, names

_ACTIVATIONS = names("gelu-tanh gelu-erf relu relu2")
_ROTARY = names("rope-scaling head-size")
_EXPERTS = names("experts unnormalized-experts")
_MULTIPLIERS = names("embedding-scale attention-scale residual-scale logit-scale")
_CLASSIC = names("layer-norm ungated-mlp")
_LEARNED = _CLASSIC | names("learned-positions no-rope")
_ALIBI = names("alibi no-rope")
_BIASLESS_NORMS = names("layer-norm no-norm-bias")
_LAYER_BIASES = names("qkv out mlp")
_FIXED_SHAPE = (objections.no_grouped_queries, objections.fixed_epsilon)

LLAMA = Architecture(
    name="LlamaForCausalLM",
    families=names("llama"),
    allows=_ROTARY | _ACTIVATIONS | {"mlp-bias"},
    keys=(keys.llama_biases,),
    joint_biases=names("qkv out"),
    takes_rowwise_fp8=True,
)
MISTRAL = replace(LLAMA, name="MistralForCausalLM", families=names("mistral"))
MIXTRAL = replace(
    LLAMA,
    name="MixtralForCausalLM",
    families=names("mixtral"),
    needs=names("experts"),
    allows=_ROTARY | _EXPERTS,
    keys=(keys.llama_biases, keys.moe),
    fuses_gate=True,
    takes_rowwise_fp8=False,
)
GRANITE, GRANITE_MOE = (
    replace(
        plain,
        families=names("granite granitemoe granitemoehybrid"),
        allows=plain.allows | _MULTIPLIERS,
        keys=(*plain.keys, keys.granite, keys.logit_scale),
    )
    for plain in (LLAMA, MIXTRAL)
)
GEMMA = replace(
    LLAMA,
    name="GemmaForCausalLM",
    families=names("gemma"),
    needs=names("embedding-scale"),
    objections=(gemma.objections,),
    embedding_axes=(0, 1),
    takes_rowwise_fp8=False,
)
GEMMA2 = replace(
    GEMMA,
    name="Gemma2ForCausalLM",
    families=names("gemma2"),
    needs=names("embedding-scale output-norms"),
    allows=GEMMA.allows | names("attention-scale logit-soft-cap attention-soft-cap"),
    keys=(keys.llama_biases, gemma.scales, keys.stating(attn_logit_softcapping="attention.soft_cap")),
    later_norms={
        "attn_out_norm": "post_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    },
)
GEMMA3 = replace(
    GEMMA2,
    name="Gemma3ForCausalLM",
    families=names("gemma3_text"),
    needs=GEMMA2.needs | {"qk-norm"},
    allows=GEMMA.allows | names("attention-scale logit-soft-cap mixed-layers"),
    keys=(keys.llama_biases, gemma.scales, gemma.two_ropes),
    scalings=names("linear dynamic llama3"),  # With yarn it makes no table for the windowed layers.
)
QWEN2 = Architecture(
    name="Qwen2ForCausalLM",
    families=names("qwen2"),
    needs=names("qkv-bias"),
    allows=_ROTARY | _ACTIVATIONS,
    keys=(keys.llama_biases, keys.qwen("qwen2")),
)
QWEN3 = Architecture(
    name="Qwen3ForCausalLM",
    families=names("qwen3"),
    needs=names("qk-norm"),
    allows=_ROTARY | _ACTIVATIONS | {"qkv-bias"},
    keys=(keys.llama_biases, keys.qwen("qwen3")),
)
QWEN2_MOE = Architecture(
    name="Qwen2MoeForCausalLM",
    families=names("qwen2_moe"),
    needs=names("experts shared-experts shared-expert-gate"),
    allows=_ROTARY | _EXPERTS | {"qkv-bias"},
    keys=(keys.llama_biases, keys.moe, keys.qwen("qwen2_moe"), keys.qwen_experts),
    fuses_gate=True,
)
QWEN3_MOE = replace(
    QWEN2_MOE,
    name="Qwen3MoeForCausalLM",
    families=names("qwen3_moe"),
    needs=names("qk-norm experts"),
    keys=(keys.llama_biases, keys.moe, keys.qwen("qwen3_moe"), keys.qwen_experts),
)
PHI3 = Architecture(
    name="Phi3ForCausalLM",
    families=names("phi3"),
    allows=names("partial-rotary rope-scaling"),
    keys=(keys.rotary_pct,),
    objections=(objections.derived_longrope_factor,),
    scalings=names("longrope"),
    fuses_gate=True,
    pipelines=False,
)
PHIMOE = replace(
    PHI3,
    name="PhiMoEForCausalLM",
    families=names("phimoe"),
    needs=_EXPERTS | names("layer-norm sparse-mixer"),
    keys=(keys.rotary_pct, keys.moe, keys.phimoe),
    objections=(objections.phimoe,),
    biases=names("qkv out head"),
)
GLM = Architecture(
    name="ChatGLMForCausalLM",
    families=names("glm"),
    allows=names("partial-rotary qkv-bias rope-scaling"),
    keys=(keys.rotary_pct, keys.glm),
    fuses_gate=True,
    rotates_neighbours=True,
    pipelines=False,
    takes_rowwise_fp8=True,
)
PHI = Architecture(
    name="PhiForCausalLM",
    families=names("phi"),
    needs=_CLASSIC | {"parallel-block"},
    allows=_ACTIVATIONS | {"partial-rotary"},
    keys=(keys.rotary_pct,),
    objections=_FIXED_SHAPE,
    biases=_LAYER_BIASES | {"head"},
    pipelines=False,
)
GPTJ = replace(
    PHI,
    name="GPTJForCausalLM",
    families=names("gptj"),
    keys=(keys.stating(rotary_dim="attention.rope.dims"),),
    objections=(*_FIXED_SHAPE, objections.fixed_width, objections.gptj),
    biases=names("mlp head"),
    rotates_neighbours=True,
)
GPT_NEOX = replace(
    PHI,
    name="GPTNeoXForCausalLM",
    families=names("gpt_neox"),
    needs=PHI.needs | {"parallel-norms"},
    # The layers demand this second name for the base, though the table is made from rotary_base.
    keys=(keys.rotary_pct, keys.stating(rotary_emb_base="attention.rope.theta")),
    objections=(*_FIXED_SHAPE, objections.fixed_width),
    biases=_LAYER_BIASES,
    later_norms={"mlp_norm": "post_attention_layernorm"},
)
GPT2 = Architecture(
    name="GPTForCausalLM",
    families=names("gpt2 gpt_bigcode"),
    needs=_LEARNED,
    allows=_ACTIVATIONS | {"attention-scale"},
    keys=(keys.joint_bias, keys.gpt),
    biases=_LAYER_BIASES,
    takes_rowwise_fp8=True,
)
ROTARY_GPT = Architecture(
    name="GPTForCausalLM",
    families=names("gpt_neox starcoder2 nemotron persimmon stablelm"),
    needs=names("layer-norm"),
    allows=_ROTARY | _ACTIVATIONS | names("attention-scale ungated-mlp partial-rotary qk-norm"),
    keys=(keys.joint_bias, keys.gpt, keys.rotary_pct),
    objections=(objections.gpt,),
    joint_biases=_LAYER_BIASES,
    takes_rowwise_fp8=True,
)
OPT = Architecture(
    name="OPTForCausalLM",
    families=names("opt"),
    needs=_LEARNED,
    allows=_ACTIVATIONS | names("post-norm no-final-norm"),
    keys=(lambda config: {"do_layer_norm_before": config.wiring.placement == "pre"},),
    objections=(*_FIXED_SHAPE, objections.opt),
    biases=_LAYER_BIASES,
    pipelines=False,
)
SEQUENTIAL_FALCON = Architecture(
    name="FalconForCausalLM",
    families=names("falcon"),
    needs=_CLASSIC,
    allows=_ACTIVATIONS | _ALIBI | {"scaled-alibi"},
    keys=(keys.joint_bias, keys.falcon),
    objections=(objections.fixed_epsilon, objections.one_kind_of_positions, objections.falcon),
    joint_biases=_LAYER_BIASES,
    takes_rowwise_fp8=True,
)
FALCON = replace(
    SEQUENTIAL_FALCON,
    needs=_CLASSIC | {"parallel-block"},
    allows=SEQUENTIAL_FALCON.allows | {"parallel-norms"},
    later_norms={"mlp_norm": "mlp_layernorm"},
    adds_biases_before_sum=True,
)
BLOOM = Architecture(
    name="BloomForCausalLM",
    families=names("bloom"),
    needs=_CLASSIC | _ALIBI | names("embedding-norm gelu-tanh"),
    objections=(objections.fixed_epsilon,),
    biases=_LAYER_BIASES,
    pipelines=False,
    takes_rowwise_fp8=True,
)
MPT = Architecture(
    name="MPTForCausalLM",
    families=names("mpt"),
    needs=_CLASSIC | _ALIBI | _BIASLESS_NORMS,
    allows=_ACTIVATIONS | names("qkv-clip alibi-max-bias"),
    keys=(keys.joint_bias, keys.clip_qkv, keys.stating(alibi_bias_max="attention.alibi.max_bias")),
    objections=(objections.fixed_epsilon, objections.fixed_width),
    pipelines=False,
    takes_rowwise_fp8=True,
)
COHERE = Architecture(
    name="CohereForCausalLM",
    families=names("cohere"),
    needs=_BIASLESS_NORMS | {"parallel-block"},
    allows=_ACTIVATIONS | names("head-size logit-scale qk-norm qk-norm-for-each-head"),
    keys=(keys.cohere, keys.logit_scale),
    objections=(objections.cohere,),
    joint_biases=names("qkv out"),
    rotates_neighbours=True,
    embedding_axes=(0,),
    takes_rowwise_fp8=True,
)
OLMO = Architecture(
    name="DbrxForCausalLM",
    families=names("olmo"),
    needs=_BIASLESS_NORMS,
    allows=_ACTIVATIONS | names("rope-scaling qkv-clip"),
    keys=(keys.joint_bias, keys.clip_qkv),
    takes_rowwise_fp8=True,
)
DBRX = replace(
    OLMO,
    families=names("dbrx"),
    needs=_BIASLESS_NORMS | {"experts"},
    allows=_EXPERTS | names("rope-scaling qkv-clip"),
    keys=(*OLMO.keys, keys.moe),
    fuses_gate=True,
    takes_rowwise_fp8=False,
)

# Of the classes that fit a model of no known family, the first is used, so the special stand before the general.
ARCHITECTURES = (
    *(GEMMA, GEMMA2, GEMMA3, QWEN2, QWEN3, QWEN2_MOE, QWEN3_MOE, LLAMA, MISTRAL, MIXTRAL, GRANITE, GRANITE_MOE),
    *(PHI3, PHIMOE, GLM, PHI, GPTJ, GPT_NEOX, GPT2, OPT, BLOOM, MPT, COHERE, OLMO, DBRX),
    *(ROTARY_GPT, FALCON, SEQUENTIAL_FALCON),
)

"""The tensors that --dtype leaves alone in a model that is known by name, where names are all there is to go by.

A test holds these lists against what each class of the installed transformers keeps in fp32.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ...tensors.dtypes import F16, DType

_IN_ANY_MODEL = (
    *(r"e_score_correction(_bias)?", "expert_bias", "balancing_biases", r"(gate|router)\.bias"),  # A router's bias
    *("A_log", "dt_bias", r"dt_proj\.bias", "D", "time_decay", "time_first", "recurrent_param"),  # A state's decay
    *(r"\w*scale(s|_inv|_2|_ub)?$", r"_?amax$", "inv_freq", "freqs"),
    r"\w+_(decay|rate|freqs?|timescales)$|frequencies|dft_mat_\w+|boundaries|bin_centers",  # Tables, not weights
    r"(\w+_)?(mean|var|std|invstd)$|cluster_(size|usage)|embed_(avg|sum)",  # Statistics
    r"\w*(_min|_max|mask|masked_bias)$",  # Bounds, which may be infinite
)
_ROUTER = r"gate\.weight"
_NORMS = r"\w*norm"
_BY_MODEL_TYPE = {
    _ROUTER: "axk1 axk2 bailing_hybrid beam deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note "
    "ernie4_5_moe ernie4_5_vl_moe exaone_moe flint glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa hy_v3 hy_v4 "
    "hy_v4_vl inkling2 inkling2_loop kimi_linear mimo_v2_flash minicpm5_moe mistral_large4 muse_spark nemotron_h "
    "kimi_k2 kimi_k25 param2moe sarvam_mla sarvam_moe solar_open unlimited_ocr",
    r"gate\.linear\.weight|gate_kernel|router_bias|embed_tokens|tok_embeddings": "ergo",
    "sinks|attn_sink|softmax_offset|learnable_sink_param": "deepseek_v4 flint hy_v4 hy_v4_vl openai_privacy_filter",
    _NORMS: "deepseek_v4 ergo",
    r"\w*conv1d": "bailing_hybrid glm5_next",
    r"\w*sconv|\w+_convolution|(attention|mlp|final|message)_input": "inkling inkling2 inkling2_loop",
    r"attn_res|\w+_gate_proj": "inkling2 inkling2_loop",
    r"\w*hc_\w+|\w+_hc|position_bias|ape": "deepseek_v4 glm5_next hy_v4 hy_v4_vl",
    "weights_proj|k_norm|lm_head": "hy_v4 hy_v4_vl",
    r"\w+_residual_gate": "ergo muse_spark",
    r"mask_emb|rel_attn\.(?!layer_norm)\w+": "xlnet",
    r"(gain|forget)_weight|middle_cycle_\w+": "inkling2_loop",
    r"gate\.wg": "hunyuan_v1_moe",
    "embed_positions": "voxtral",
    "codec_model|vision_tokenizer|audio_tokenizer": "apertus1p5 kyutai_speech_to_text",
}
"""Components of stored names, each with the model types in which transformers loads them in fp32."""
_INSTEAD_OF_FP16 = {
    _NORMS: "afmoe gpt_oss",
    "weights_proj": "axk2 deepseek_v32 deepseek_v4 glm_moe_dsa mistral_large4",
    r"compressor\.(indexer\.)?(wkv|wgate|kv_proj|gate_proj)": "deepseek_v4",
    r"down_weight|\w+_message_gate": "inkling2_loop",
    r"classifier\.weight": "longcat_flash",
    "query_tokens|qformer": "blip-2 instructblip instructblipvideo",
    "wo": "mt5 pop2piano t5 udop umt5",
}
"""These it loads in fp32 where the model is in fp16, but not where it is in bf16."""


def fp32_names(config: Mapping[str, Any], dtype: DType) -> re.Pattern[str]:
    """Finds the names of the tensors that are not to be cast to `dtype`."""
    sections = (each for each in (config, config.get("text_config")) if isinstance(each, Mapping))
    model_types = {str(section.get("model_type")).removesuffix("_text") for section in sections}
    entries = [*_BY_MODEL_TYPE.items(), *(_INSTEAD_OF_FP16.items() if dtype == F16 else ())]
    own = (part for part, owners in entries if model_types & set(owners.split()))
    return re.compile(rf"(?<![^.])({'|'.join((*_IN_ANY_MODEL, *own))})(\.|$)")

"""The tensors that --dtype leaves alone in a model that is known by name, where names are all there is to go by.

A test holds these lists against what each class of the installed transformers keeps in fp32.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

_IN_ANY_MODEL = (
    *(r"e_score_correction(_bias)?", "expert_bias", r"(gate|router)\.bias"),  # A router's selection bias
    *("A_log", "dt_bias", r"dt_proj\.bias", "D", "time_decay", "time_first", "recurrent_param"),  # A state's decay
    *(r"\w*scale(s|_inv|_2|_ub)?$", r"_?amax$", "inv_freq", "freqs"),
    r"\w*(_min|_max|mask|masked_bias)$",  # Bounds, which may be infinite
)
_ROUTER = r"gate\.weight"
_NORMS = r"\w*norm"
_BY_MODEL_TYPE = {
    _ROUTER: "axk1 axk2 bailing_hybrid beam deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note "
    "ernie4_5_moe ernie4_5_vl_moe exaone_moe flint glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa hy_v3 hy_v4 "
    "hy_v4_vl inkling2 inkling2_loop kimi_linear mimo_v2_flash minicpm5_moe mistral_large4 muse_spark nemotron_h "
    "solar_open unlimited_ocr",
    r"router\.gate\.weight|gate\.linear\.weight": "ergo hy_v3",
    "sinks|attn_sink": "deepseek_v4 flint hy_v4 hy_v4_vl openai_privacy_filter",
    _NORMS: "deepseek_v4 ergo",
    r"\w*conv1d": "bailing_hybrid glm5_next",
    r"\w*sconv|\w+_convolution|(attention|mlp|final|message)_input|\w+_gate_proj": "inkling inkling2 inkling2_loop",
    r"\w*hc_\w+|\w+_hc|position_bias|ape": "deepseek_v4 glm5_next hy_v4 hy_v4_vl",
    "weights_proj|k_norm|lm_head": "hy_v4 hy_v4_vl",
    r"\w+_residual_gate": "ergo muse_spark",
    "embed_tokens": "ergo",
    "embed_positions": "voxtral",
    "codec_model|vision_tokenizer|audio_tokenizer": "apertus1p5 kyutai_speech_to_text",
    "wo": "mt5 pop2piano t5 udop umt5",
}
"""Components of names, each with the model types in which transformers loads them in fp32."""


def is_delicate(name: str, config: Mapping[str, Any]) -> bool:
    return _pattern(tuple(_model_types(config))).search(name) is not None


def _model_types(config: Mapping[str, Any]) -> Iterator[str]:
    for section in (config, config.get("text_config")):
        if isinstance(section, Mapping):
            yield str(section.get("model_type")).removesuffix("_text")


@functools.cache
def _pattern(model_types: tuple[str, ...]) -> re.Pattern[str]:
    own = (part for part, owners in _BY_MODEL_TYPE.items() if set(model_types) & set(owners.split()))
    return re.compile(rf"(^|\.)({'|'.join((*_IN_ANY_MODEL, *own))})(\.|$)")

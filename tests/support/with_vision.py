"""Tiny models with vision, for the families whose language model transformers cannot generate with alone."""

import functools
import json

from .cases.deepseek import V3, YARN
from .cases.sparse import M3
from .models import FAMILIES, with_random_weights
from .sizes import HIDDEN, LLAMA, LLAMA3, SIZES, WIDTH

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": HIDDEN}
QWEN_TOWER |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [6, 3, 3], "mrope_interleaved": True}}
STEP = SIZES | {"intermediate_size": WIDTH, "num_attention_groups": 2, "head_dim": 24, "sliding_window": 11}
STEP |= {"layer_types": ["full_attention", "sliding_attention", "full_attention"], "rope_scaling": LLAMA3}
STEP |= {"rope_theta": [5000.0, 300.0, 5000.0], "partial_rotary_factors": [0.5, 1.0, 0.5], "pad_token_id": 0}
STEP |= {"attention_other_setting": {"num_attention_heads": 16}, "moe_layers_enum": "1,2", "moe_top_k": 3}
STEP |= {"moe_num_experts": 6, "moe_intermediate_size": 64, "share_expert_dim": 80, "moe_router_scaling_factor": 3.0}
STEP |= {"swiglu_limits": [0.0, 0.0, 0.8], "swiglu_limits_shared": [1.2, 1.1, 0.0]}

WITH_VISION = {
    "qwen3-vl": ("qwen3_vl", LLAMA | MROPE | {"head_dim": 24}, QWEN_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", FAMILIES["qwen3-moe"][1] | MROPE | {"head_dim": 24}, QWEN_TOWER),
    "kimi-k2.5": ("kimi_k25", V3 | {"model_type": "kimi_k2", "rope_scaling": YARN, "rms_norm_eps": 1e-6}, TOWER),
    "minimax-m3-vl": ("minimax_m3_vl", M3 | {"swiglu_limit": 7.0}, TOWER),
    "step-3.7": ("step3p7", STEP, TOWER | {"image_size": 28}),
}


@functools.cache
def with_vision(case, dtype="float32", **changes):
    """As `models.tiny`. `changes` are to the language model's keys, and only to those that it has."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    model_type, text, tower = json.loads(json.dumps(WITH_VISION[case]))
    small = {"projector_hidden_size": 32, "projection_hidden_size": 32, "tie_word_embeddings": False}
    text |= {key: value for key, value in changes.items() if key in text} | {"tie_word_embeddings": False}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=tower, **small)
    module = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    return with_random_weights(module, case, dtype)

"""Tiny models with each kind of tower that llama.cpp runs."""

import functools
import json

from .folders import edit_tensors
from .gguf_cases import CHANGES
from .models import CASES, MORE_CASES, with_random_weights
from .sizes import HIDDEN
from .with_vision import MROPE

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
_SIGLIP = _SIZES | {"image_size": 56, "patch_size": 14}
_QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": HIDDEN}
_QWEN |= {"num_position_embeddings": 16}
_GEMMA4 = _SIZES | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256, "standardize": True}
_AUDIO = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 40}
TOWERS = {
    "gemma3": ("gemma3", {"vision_config": _SIGLIP, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", {"vision_config": _GEMMA4 | {"use_clipped_linears": True}, "audio_config": _AUDIO}),
    "qwen3_vl": ("qwen3", {"vision_config": _QWEN | {"deepstack_visual_indexes": [1, 2]}}),
    "qwen3_5": ("qwen3.5", {"vision_config": _QWEN}),
    "qwen4_exp": ("qwen4-exp", {"vision_config": _QWEN}),
    "mistral3": ("mistral", {"vision_config": _SIGLIP | {"hidden_act": "silu", "model_type": "pixtral"}}),
    "idefics3": ("llama", {"vision_config": _SIGLIP, "pad_token_id": 0}),
    "llava": ("llama", {"vision_config": _SIGLIP}),
}
"""By model type: the case of the language model, and the rest of the config."""
_PROCESSOR = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.1], "image_seq_length": 4}


def _as_published(model_type, tensors):
    """transformers 5 saves Gemma 3's tower one level higher, and leaves Gemma 4's bounds infinite. Some stay so."""
    for index, name in enumerate(list(tensors)):
        if model_type == "gemma3" and name.startswith("vision_tower."):
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
        elif name.endswith(("_min", "_max")) and "k_proj" not in name:
            tensors[name] = tensors[name].clamp(-5 - index, 5 + index)


@functools.cache
def with_tower(model_type, case=None, **changes):
    """As `models.tiny`. `case` is another language model's, and `changes` are to its keys."""
    from tokenizers import Tokenizer
    from transformers import AutoConfig, AutoModelForImageTextToText

    usual, rest = json.loads(json.dumps(TOWERS[model_type]))
    case = case or usual
    inner, text = (CASES | MORE_CASES)[case]
    text = text | CHANGES.get(case, {}) | changes | (MROPE | {"head_dim": 24} if model_type == "qwen3_vl" else {})
    text = json.loads(json.dumps(text if model_type == "qwen3_vl" else text | {"model_type": inner}))
    config = AutoConfig.for_model(model_type, text_config=text, **rest)
    made = with_random_weights(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"), model_type)
    (made.path / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR | {"size": {"longest_edge": 56}}))
    edit_tensors(made.path / "model.safetensors", functools.partial(_as_published, model_type))
    tokenizer = Tokenizer.from_file(str(made.path / "tokenizer.json"))
    tokenizer.add_special_tokens(["[IMG_BREAK]", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "\n\n"])
    tokenizer.save(str(made.path / "tokenizer.json"))
    return made

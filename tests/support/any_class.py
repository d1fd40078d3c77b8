"""A tiny random model of any class of the installed transformers, made by shrinking its default config."""

import contextlib
import copy
import re
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WRAPPERS = {
    name: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[name]
    for name in (
        *("gemma3", "gemma4", "idefics3", "internvl", "llama4", "llava", "llava_next", "mistral3", "paligemma"),
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    )
}
VOCAB, HIDDEN, LAYERS, MOST_PARAMETERS = 96, 32, 4, 1_500_000
IDS = [5, 17, 40, 9, 71, 33, 8, 60]
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB,
    r"(out_)?hidden_size|d_model|n_embd|n_embed|emb_dim|embed_dim|embedding_(size|dim)|dim|word_embed_proj_dim": HIDDEN,
    r"lru_width|attention_hidden_size|(in|out)put_embedding_size|projection_dim|vision_output_dim|d_embed": HIDDEN,
    r"projector_(in|out)put_dim|backbone_hidden_size": HIDDEN,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_\w+)?|n_inner|d_inner|dff|dim_ff|d_ff|feed_forward_size": 24,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|num_blocks": LAYERS,
    r"depth": 2,
    r"(\w+_)?(num_attention_heads|attention_heads)|n_heads?|num_heads|\w+_num_(key_|value_)?heads|index_n_heads": 4,
    r"(\w+_)?num_(global_)?key_value_heads|kv_n_heads|num_kv_heads": 2,
    r"(\w+_)?head_dim|kv_channels|d_head|dim_head|attention_head_size|hidden_size_per_layer_input": 8,
    r"rotary_dim": 4,
    r"\w+_lora_rank|laurel_rank|(ssm_|mamba_d_)state(_size)?|state_size|chunk_size|mamba_chunk_size|adapter_rank": 8,
    r"(n_routed|num_local|num|moe_num)_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts|index_topk": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|mamba_n_groups|num_expert_group|o_groups": 1,
    r"mamba_(n|num)_heads|n_mamba_heads|mamba_d_head": 8,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"num_kv_shared_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len|context_length": 64,
    r"patch_size": 4,
    r"image_size": 8,
    r"num_position_embeddings|position_embedding_size": 16,
    r"mm_tokens_per_image": 4,
}
_SAME_HEADS = {"num_key_value_heads": 4}
_ATTEMPTS = (
    {},
    _SAME_HEADS,
    _SAME_HEADS | {"qk_head_dim": 16},
    {"head_dim": 16},
    {"head_dim": 32},
    {"head_dim": 64, "qk_rope_head_dim": 8},
    {"num_heads": 8},
    {"num_hidden_layers": 8},
    {"head_dim": 8, "n_shared_experts": 1, "num_experts_per_tok": 1},
)
"""Classes tie their sizes together in different ways."""


class CannotShrinkError(Exception):
    pass


def logits(module, **inputs):
    with torch.no_grad():
        return module.eval()(**{"input_ids": torch.tensor([IDS]), "use_cache": False} | inputs).logits.float()


@contextlib.contextmanager
def quiet():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def tiny_of(model_type, class_name=None, **changes):
    """A module whose every weight is random, and which gives finite logits."""
    model_class, causes = getattr(transformers, class_name or CAUSAL[model_type]), []
    for attempt in _ATTEMPTS:
        try:
            with quiet():
                return _built(model_class, model_type, attempt, changes)
        except Exception as error:
            causes.append(f"{type(error).__name__}: {error}")
    raise CannotShrinkError(" ".join(causes[0].split())[:200])


def _built(model_class, model_type, attempt, changes):
    default = transformers.AutoConfig.for_model(model_type)
    if not isinstance(default, model_class.config_class):
        default = default.get_text_config()
    config = type(default).from_dict(_shrunk(default.to_dict(), attempt) | changes)
    with torch.device("meta"):
        size = sum(each.numel() for each in model_class(copy.deepcopy(config)).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    module = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.isfinite().all() and not re.search(r"mask|attn\.bias$", name):
            tensor += torch.randn(tensor.shape) * 0.1
    if not logits(module).isfinite().all():
        raise ValueError("its logits are not finite")
    return module


def _shrunk(values, attempt):
    layers = next((values[key] for key in ("num_hidden_layers", "num_layers", "n_layer") if values.get(key)), None)
    count, shrunk = attempt.get("num_hidden_layers", LAYERS), {}
    for key, value in values.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if key == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = _shrunk(value, attempt)
        elif type(value) is int and size is not None:
            value = attempt.get(key, size if value > 0 else value)
        elif type(value) is int and re.search(r"token_(id|index)$|_index$", str(key)) and value >= VOCAB:
            value = VOCAB - 1 - len(key) % 16
        elif isinstance(value, list) and (len(value) == layers or str(key).endswith(("_types", "block_type"))):
            kinds = list(dict.fromkeys(map(repr, value)))
            value = [next(each for each in value if repr(each) == kinds[i % len(kinds)]) for i in range(count)]
            value = [size] * count if size and type(value[0]) is int else value
        elif key == "mrope_section":
            value = [2, 1, 1]
        elif key == "eos_token_id" and value:
            value = 2
        elif value is None and size and re.search("experts|head_dim", key) and key != "head_dim":
            value = size
        value = attempt[key] if value is None and key in attempt else value
        shrunk[key] = value
    if "rope_parameters" in shrunk and re.match(r"qwen2(_5)?_vl_text", str(shrunk.get("model_type"))):
        shrunk["rope_parameters"]["mrope_section"] = [2, 1, 1]
    return shrunk

"""PEFT models with every trainable weight random."""

import copy
import warnings

import torch
from peft import LoraConfig, get_peft_model

from .models import HIDDEN, IDS, VOCAB, tiny

ADDED = [VOCAB, VOCAB + 1, VOCAB + 2]
ENDS = ["embed_tokens", "lm_head"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PATTERNS = {"rank_pattern": {"up_proj": 7, r"layers\.1\..*q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}}
GROWN = {"added": 3, "target_modules": ["q_proj"]}

ADAPTERS = {
    "plain": ("llama", {}),
    "rslora": ("qwen2", {"use_rslora": True}),
    "mica": ("llama", {"init_lora_weights": "mica", "target_modules": ["v_proj"]}),
    "nora": ("llama", {"init_lora_weights": "nora", "target_modules": ["v_proj"]}),
    "patterns": ("llama", PATTERNS),
    "dora": ("llama-biases", {"use_dora": True}),
    "dora-embedding": ("llama", {"use_dora": True, "target_modules": ENDS}),
    "embedding-tied": ("llama-tied", {"target_modules": ["embed_tokens"]}),
    "head-tied": ("llama-tied", {"target_modules": ["lm_head"]}),
    "embedding-kept-tied": ("llama-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "embedding-scaled": ("gemma2", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["norm"]}),
    "saved-embedding-tied": ("llama-tied", {"modules_to_save": ["embed_tokens"]}),
    "saved-kept-tied": ("llama-tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": ("phi", {"bias": "all"}),
    "lora-bias": ("llama-biases", {"lora_bias": True}),
    "lora-bias-first": ("mistral", {"lora_bias": True, "target_modules": ["q_proj", "down_proj"]}),
    "fused": ("phi3", {"use_dora": True}),
    "transposed": ("gpt2", {"fan_in_fan_out": True, "bias": "lora_only"}),
    "transposed-dora": ("gpt1", {"use_dora": True, "target_modules": ["c_attn"], "modules_to_save": ["c_fc"]}),
    "offset-positions": ("opt", {"modules_to_save": ["embed_positions"], "target_modules": ["fc1", "out_proj"]}),
    "experts": ("mixtral", {"target_modules": ATTENTION}),
    "stacked-experts": ("mixtral", {}),
    "stacked-experts-down": ("qwen3-moe", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
    "velora": ("llama", {"velora_config": {"num_groups": 4}, "target_modules": ["v_proj"]}),
    "rows-differ-tied": ("llama-tied", {"trainable_token_indices": {"embed_tokens": [IDS[1]], "lm_head": [9, 4]}}),
    "rows-alike-tied": ("llama-tied", {"trainable_token_indices": {"embed_tokens": [IDS[1]], "lm_head": [IDS[1]]}}),
    "rows-of-head-tied": ("llama-tied", {"trainable_token_indices": {"lm_head": [IDS[1], 4]}}),
    "rows-of-embedding-tied": ("llama-tied", {"trainable_token_indices": {"embed_tokens": [IDS[1]]}}),
    "token-rows": ("llama", {"trainable_token_indices": [IDS[3], IDS[0], 0, VOCAB - 1]}),
    "token-rows-tied": ("llama-tied", {"trainable_token_indices": [IDS[3], IDS[0]]}),
    "token-rows-by-module": ("llama", {"trainable_token_indices": {"embed_tokens": [IDS[1]], "lm_head": [9, 4]}}),
    "grown-saved": ("llama", GROWN | {"modules_to_save": ENDS}),
    "grown-targeted": ("llama-tied", GROWN | {"target_modules": ["embed_tokens"]}),
    "grown-rows": ("llama", GROWN | {"trainable_token_indices": ADDED}),
    "grown-rows-tied": ("llama-tied", GROWN | {"trainable_token_indices": ADDED}),
}


def adapted(case, added=0, base=None, **settings):
    """A copy of a tiny model, with `added` more tokens, inside an adapter."""
    module = copy.deepcopy((base or tiny(case)).module)
    torch.manual_seed(1)
    if added:
        module.resize_token_embeddings(VOCAB + added, mean_resizing=False)
    config = LoraConfig(**{"r": 5, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return randomized(get_peft_model(module, config))


def randomized(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape) * 0.7 / HIDDEN**0.5
    return model.eval()


def prompt_for(model):
    return [*IDS, *(ADDED if model.config.vocab_size > VOCAB else [])]

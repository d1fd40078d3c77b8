"""Tiny transformers models with every weight, norm and bias random, saved as Hugging Face folders."""

import functools
import importlib
import json
import pkgutil
from dataclasses import dataclass
from pathlib import Path

from . import cases
from .sizes import (  # noqa: F401
    CONTEXT,
    GEMMA2,
    GPT,
    HEADS,
    HIDDEN,
    IDS,
    LAYERS,
    LLAMA,
    LLAMA3,
    LONGROPE,
    OPT,
    ORIGINAL,
    PHI3,
    SIZES,
    VOCAB,
    WIDTH,
)
from .tools import lasting_folder

FAMILIES = {
    "llama": ("llama", LLAMA),
    "mistral": ("mistral", LLAMA | {"sliding_window": None}),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", LLAMA),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 24}),
    "qwen3-moe": (
        "qwen3_moe",
        LLAMA | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 80, "norm_topk_prob": True},
    ),
    "phi": ("phi", SIZES | {"intermediate_size": WIDTH, "partial_rotary_factor": 0.5, "rope_theta": 5000.0}),
    "phi3": ("phi3", PHI3),
    "gemma": ("gemma", LLAMA | {"head_dim": 24}),
    "gemma2": ("gemma2", GEMMA2 | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA2 | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
    "gpt2": ("gpt2", GPT | {"n_inner": WIDTH}),
    "opt": ("opt", OPT),
    "opt-350m": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 112}),
    "gpt1": ("openai-gpt", GPT),
}
VARIANTS = {
    "llama-tied": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "llama-biases": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "llama-narrow-heads": ("llama", LLAMA | {"head_dim": 12}),
    "llama-wide-heads": ("llama", LLAMA | {"head_dim": 24}),
    "llama-linear": ("llama", LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama-dynamic": ("llama", LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "llama-llama3": ("llama", LLAMA | {"rope_scaling": LLAMA3}),
    "llama-yarn": ("llama", LLAMA | {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0}}),
    "mistral-window": ("mistral", LLAMA | {"sliding_window": 11}),
    "phi3-longrope": ("phi3", PHI3 | ORIGINAL | {"rope_scaling": LONGROPE}),
}
CASES = FAMILIES | VARIANTS
"""Those that nearly every target takes."""
MORE_CASES = {
    name: case
    for module in pkgutil.iter_modules(cases.__path__)
    for name, case in importlib.import_module(f"{cases.__name__}.{module.name}").CASES.items()
}

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = "The quick brown fox jumps over the lazy dog, then naps in the sun for 1234 seconds.\n  def f(x): return x + 1"


@dataclass(frozen=True)
class Tiny:
    path: Path
    """Shared by all tests: copy it before changing it."""
    module: object

    def logits(self, ids=IDS):
        return reference_logits(self.module, ids)


def families_of_transformers():
    """Without those that only their makers' code loads."""
    from weightcast.families.base.lookup import built_in_families

    return [family for family in built_in_families() if family.model_type not in ("mimo",)]


def reference_logits(module, ids):
    import torch

    with torch.no_grad():
        return module(torch.tensor([list(ids)])).logits[0].float().numpy()


def tiny(case="llama", *, dtype="float32", seed=0, **config):
    """A model of `CASES` or `MORE_CASES` with `config` laid over it. The module computes in fp32."""
    return _tiny(case, dtype, seed, json.dumps(config, sort_keys=True))


@functools.cache
def _tiny(case, dtype, seed, changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, values = (CASES | MORE_CASES)[case]
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(values)) | json.loads(changes))
    module = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return with_random_weights(module, case, dtype, seed)


def with_random_weights(module, case, dtype="float32", seed=0):
    import torch

    config, model_type = module.eval().config, module.config.model_type
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * 1.3 / HIDDEN**0.5
        else:
            is_gain = name.endswith("weight") and model_type not in ("gemma", "gemma2", "gemma3_text")
            parameter.data = noise * 0.2 + is_gain
        parameter.data = parameter.data.to(getattr(torch, dtype))
    stored = module.state_dict()
    for name, buffer in module.named_buffers():
        if name in stored and buffer.ndim == 1 and buffer.is_floating_point():  # The others are causal masks.
            buffer += torch.randn(buffer.shape, generator=generator) * 0.2
        elif name.endswith("tid2eid"):  # DeepSeek V4's experts for each token
            buffer.copy_(torch.randint(config.n_routed_experts, buffer.shape, generator=generator))
    path = lasting_folder() / case
    module.save_pretrained(path)
    for parameter in module.parameters():  # module.float() would also touch the rope tables
        parameter.data = parameter.data.float()
    write_tokenizer(path)
    return Tiny(path, module)


def write_tokenizer(folder):
    """A byte-level BPE with fewer tokens than the embedding has rows."""
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<|endoftext|>",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@functools.cache
def _tokenizer_json():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 11,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()

"""GPT-2 and GPT-1, and GPTBigCode (StarCoder 1), which is GPT-2 with one kv head."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..common.fields import Fields, boolean
from .base.family import Family
from .naming import QKV, Naming
from .naming.steps import InterleaveHeads, Transpose
from .rules import ALL_BIASES, LAYER_NORM_AND_NO_GATE, Activation, Draft, Key, Switch, epsilon, sizes


class ScoreScale:
    """Scores may go without the usual scale, and may be divided by the number of their layer."""

    def read(self, fields: Fields, draft: Draft) -> None:
        usual = draft.head_dim**-0.5 if draft.head_dim else 1.0
        scale = usual if fields.get("scale_attn_weights", boolean) else 1.0
        if fields.get("scale_attn_by_inverse_layer_idx", boolean, False):
            draft["attention.scale"] = lambda layer: scale / (layer + 1)
        elif scale != usual:
            draft["attention.scale"] = scale

    def write(self, config: Config) -> Mapping[str, Any]:
        first, last = (config.layers[index].attention.score_scale for index in (0, -1))
        return {"scale_attn_weights": first != 1, "scale_attn_by_inverse_layer_idx": not math.isclose(first, last)}


RULES = (*sizes("n_embd", "n_layer", "n_head", "n_positions"), epsilon("layer_norm_epsilon"))
SYNONYMS = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
SYNONYMS |= {"max_position_embeddings": "n_positions"}
MLP = (Key("n_inner", "mlp.width", optional=True), Activation("activation_function"))
DEFAULTS = {"n_embd": 768, "n_layer": 12, "n_head": 12, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
FIXED = ALL_BIASES | LAYER_NORM_AND_NO_GATE | {"embedding.learned_positions": True}
SUMMARY_KEYS = tuple(
    f"summary_{name}" for name in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")
)
"""They shape a classification head."""
NAMES = Naming(
    {
        "embed": "wte",
        "positions": "wpe",
        "attn_norm": "ln_1",
        **dict.fromkeys(QKV, "attn.c_attn"),
        "attn.o": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    base="transformer.",
    layer="h.{}.",
    steps=[Transpose()],
    buffers=r"attn\.(masked_)?bias|position_ids",
)

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    DEFAULTS
    | {"vocab_size": 50257, "n_positions": 1024, "activation_function": "gelu_new", "scale_attn_weights": True},
    (*RULES, *MLP, ScoreScale()),
    [NAMES],
    FIXED,
    harmless=(*SUMMARY_KEYS, "reorder_and_upcast_attn"),
    synonyms=SYNONYMS,
)

GPT1 = Family(
    "openai-gpt",
    "OpenAIGPTLMHeadModel",
    DEFAULTS | {"vocab_size": 40478, "n_positions": 512, "afn": "gelu"},
    (*RULES, Activation("afn", {"gelu": "gelu-tanh", "relu": "relu", "silu": "silu", "swish": "silu"})),
    [NAMES.having({"embed": "tokens_embed", "positions": "positions_embed"})],
    FIXED | {"wiring.placement": "post", "final_norm": False},
    harmless=SUMMARY_KEYS,
    synonyms=SYNONYMS,
)

GPT_BIGCODE = Family(
    "gpt_bigcode",
    "GPTBigCodeForCausalLM",
    {**GPT2.defaults, "activation_function": "gelu_pytorch_tanh", "multi_query": True},
    (
        *RULES,
        *MLP,
        Switch("multi_query", {"attention.kv_heads": 1}),
        Switch("scale_attn_weights", off={"attention.scale": 1.0}),
    ),
    [replace(NAMES, steps=[InterleaveHeads()], buffers=r"(attn|transformer)\.(masked_)?bias")],
    FIXED,
    harmless=("attention_softmax_in_fp32", "scale_attention_softmax_in_fp32"),
    synonyms=SYNONYMS,
)

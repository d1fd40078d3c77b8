"""GPT-2 and GPT-1."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..common.fields import Fields, boolean
from .base.family import Family
from .naming import QKV, Naming
from .naming.steps import Transpose
from .rules import ALL_BIASES, Activation, Draft, Key, epsilon, sizes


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
DEFAULTS = {"n_embd": 768, "n_layer": 12, "n_head": 12, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
FIXED = ALL_BIASES | {"norm.kind": "layer", "mlp.gated": False, "embedding.learned_positions": True}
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
    (*RULES, Key("n_inner", "mlp.width", optional=True), Activation("activation_function"), ScoreScale()),
    [NAMES],
    FIXED,
    harmless=(*SUMMARY_KEYS, "reorder_and_upcast_attn"),
)

GPT1 = Family(
    "openai-gpt",
    "OpenAIGPTLMHeadModel",
    DEFAULTS | {"vocab_size": 40478, "n_positions": 512, "afn": "gelu"},
    (*RULES, Activation("afn", {"gelu": "gelu-tanh", "relu": "relu", "silu": "silu", "swish": "silu"})),
    [NAMES.having({"embed": "tokens_embed", "positions": "positions_embed"})],
    FIXED | {"wiring.placement": "post", "final_norm": False},
    harmless=SUMMARY_KEYS,
)

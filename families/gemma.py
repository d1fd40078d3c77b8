"""Gemma 1 and 2, and the text model of Gemma 3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..canonical.config import Config
from ..common.errors import InputError
from ..common.fields import Fields, count, number, text
from . import llama
from .base.family import Family
from .base.wrapper import BESIDE, WITHIN, Wrapper
from .rules import ACTIVATIONS, Activation, Draft, Key, Rule, WholeHeads, Window, changed
from .rules.rope import Rotary
from .rules.rope_by_layer import TwoRopes


class ScaledEmbedding(Rule):
    def read(self, fields: Fields, draft: Draft) -> None:
        draft["embedding.scale"] = draft["hidden_size"] ** 0.5


class QueryScalar:
    def read(self, fields: Fields, draft: Draft) -> None:
        scalar = fields.get("query_pre_attn_scalar", count)
        draft["attention.scale"] = None if scalar == draft.head_dim else scalar**-0.5

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"query_pre_attn_scalar": round(config.layers[0].attention.score_scale ** -2)}


def gemma3_pattern(fields: Fields, layer: int) -> bool:
    period = fields.get("sliding_window_pattern", count, None) or fields.get("_sliding_window_pattern", count, 6)
    return (layer + 1) % period != 0


def one_activation(fields: Fields) -> Fields:
    """Gemma 1's files say "gelu" and mean the tanh form. Older transformers goes by `hidden_activation` instead."""
    stated, older = fields.raw("hidden_act"), fields.get("hidden_activation", text, None)
    meant = "gelu_pytorch_tanh" if stated in (None, "gelu") else str(stated)
    if older is not None and ACTIVATIONS.get(older, older) != ACTIVATIONS.get(meant, meant):
        wanted = "gelu_python" if older == "gelu" else older
        raise InputError(
            f"{fields.origin} gives two activations: transformers 5 takes {meant} from hidden_act, and earlier ones "
            f"{older} from hidden_activation. Choose with --set hidden_activation=null or --set hidden_act={wanted}."
        )
    return changed(fields, {"hidden_act": meant})


BLOCK: tuple[Rule, ...] = (*llama.SHAPES, llama.RMS_NORM, *llama.ATTENTION_BIAS, ScaledEmbedding())
SANDWICH: tuple[Rule, ...] = (
    *BLOCK,
    Activation("hidden_activation"),
    QueryScalar(),
    WholeHeads(),
    Key("final_logit_softcapping", "head.soft_cap", number, optional=True),
)
DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 256000,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
}
LATER_DEFAULTS = (
    DEFAULTS
    | {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}
    | {"num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}
)
NAMES = llama.NAMES.having(
    {
        "attn_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    }
)
WITH_VISION = Wrapper("gemma3", "Gemma3ForConditionalGeneration", (BESIDE, WITHIN), llama.VISION_TOWER)

GEMMA = Family(
    "gemma",
    "GemmaForCausalLM",
    DEFAULTS
    | {"hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 16},
    (*BLOCK, Activation("hidden_act", {"gelu_python": "gelu-erf"} | ACTIVATIONS), Rotary()),
    [llama.NAMES],
    {"norm.offset": True},
    upgrade=one_activation,
)

GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    LATER_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    (
        *SANDWICH,
        Key("attn_logit_softcapping", "attention.soft_cap", number, optional=True),
        Rotary(),
        Window(lambda fields, layer: layer % 2 == 0),
    ),
    [NAMES],
    {"norm.offset": True, "wiring.output_norms": True},
)

GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    LATER_DEFAULTS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    (*SANDWICH, TwoRopes(Window(gemma3_pattern), "rope_local_base_freq")),
    WITH_VISION.with_wrapped(NAMES),
    {"norm.offset": True, "wiring.output_norms": True, "attention.qk_norm": True},
    wrapper=WITH_VISION,
)

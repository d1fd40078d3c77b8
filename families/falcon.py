"""Falcon, in the forms of 7B, 11B, 40B and RW."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.attention import Attention
from ..canonical.parts.positions import Alibi
from ..common.errors import InputError
from ..common.fields import Fields, boolean, count
from . import bloom, llama
from .base.family import Family
from .naming import Naming
from .rules import (
    ALL_BIASES,
    LAYER_NORM_AND_NO_GATE,
    Activation,
    Draft,
    Key,
    Rotary,
    WholeHeads,
    changed,
    epsilon,
    flag,
)


class Form:
    """The new decoder architecture has grouped queries, and the old one a kv head for each head or one for all."""

    def read(self, fields: Fields, draft: Draft) -> None:
        is_new, is_parallel = (fields.get(key, boolean, False) for key in ("new_decoder_architecture", "parallel_attn"))
        norms = fields.get("num_ln_in_parallel_attn", count, 2 if is_new else 1)
        if (is_new and not is_parallel) or (is_parallel and norms > (2 if is_new else 1)):
            raise InputError(
                f"{fields.origin}: Falcon has no form with this new_decoder_architecture, parallel_attn and "
                "num_ln_in_parallel_attn. Correct them with --set."
            )
        if is_parallel:
            draft["wiring.placement"] = "parallel-own-norms" if norms == 2 else "parallel"
        grouped, single = fields.get("num_kv_heads", count, None), fields.get("multi_query", boolean, False)
        draft["attention.kv_heads"] = grouped if is_new else 1 if single else None

    def write(self, config: Config) -> Mapping[str, Any]:
        attention, placement = config.first(Attention), config.wiring.placement
        two_norms = placement == "parallel-own-norms"
        is_new = two_norms or attention.kv_heads not in (1, attention.heads)
        return {
            "new_decoder_architecture": is_new,
            "parallel_attn": placement.startswith("parallel"),
            "num_ln_in_parallel_attn": (2 if two_norms else 1) if is_new else None,
            "multi_query": attention.kv_heads < attention.heads,
            "num_kv_heads": attention.kv_heads,
        }


class RopeOrAlibi(Rotary):
    def read(self, fields: Fields, draft: Draft) -> None:
        if fields.get("alibi", boolean, False):
            draft["attention.alibi"] = Alibi(scaled=True)
        else:
            super().read(fields, draft)

    def write(self, config: Config) -> Mapping[str, Any]:
        return {"alibi": True} if config.find(Alibi) else {"alibi": False, **super().write(config)}


def upgrade(fields: Fields) -> Fields:
    """The first releases came with code of their own, under other model types and with other defaults."""
    if (model_type := fields.raw("model_type")) not in ("RefinedWeb", "RefinedWebModel"):
        return fields
    renamed = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_head_kv": "num_kv_heads"}
    values = {usual: fields.raw(key) for key, usual in renamed.items() if key in fields}
    values |= {"new_decoder_architecture": model_type == "RefinedWeb", "multi_query": False, "parallel_attn": False}
    return changed(fields, {**values, **fields.values})


def with_two_norms(naming: Naming, config: Config) -> Naming:
    if config.wiring.placement != "parallel-own-norms":
        return naming
    return naming.having({"attn_norm": "ln_attn", "mlp_norm": "ln_mlp"})


FALCON = Family(
    "falcon",
    "FalconForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 65024, "hidden_size": 4544, "num_attention_heads": 71, "layer_norm_epsilon": 1e-5}
    | {"activation": "gelu", "multi_query": True, "parallel_attn": True, "tie_word_embeddings": True},
    (
        *llama.SIZES,
        Key("ffn_hidden_size", "mlp.width", optional=True),
        epsilon("layer_norm_epsilon"),
        Activation("activation"),
        *flag("bias", *ALL_BIASES),
        Form(),
        RopeOrAlibi(),
        WholeHeads(),
    ),
    [replace(bloom.NAMES, adapt=with_two_norms)],
    LAYER_NORM_AND_NO_GATE,
    aliases=("RefinedWeb", "RefinedWebModel", "RWForCausalLM"),
    upgrade=upgrade,
    ships_code=True,
    synonyms={"n_embed": "hidden_size"},
)

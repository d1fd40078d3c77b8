"""DeepSeek V3.2 and GLM-5: DeepSeek V3 with an indexer, which picks the keys that each query attends to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..canonical.config import Config
from ..canonical.parts.latent_attention import LatentAttention
from ..common.errors import InputError
from ..common.fields import Fields, integer, list_of, text
from . import deepseek
from .base.family import Family
from .naming import Naming
from .naming.steps import InterleaveRope
from .rules import Draft, Key, MlpLayerTypes, Requires, Rule, SharedExperts, dense_first, grouped_sigmoid_routing

OWN, SHARED = "full", "shared"


class SharedIndexers:
    """From GLM-5.2 on, most layers reuse the picks of an earlier one. A list, a pattern or a period says which."""

    def read(self, fields: Fields, draft: Draft) -> None:
        types = self._types(fields, draft["layers"])
        if len(types) < draft["layers"] or not set(types) <= {OWN, SHARED}:
            raise InputError(
                f"{fields.origin}: indexer_types must say {OWN} or {SHARED} for each of the {draft['layers']} layers. "
                "Correct it, or override it with --set."
            )
        draft["latent.indexer"] = lambda layer: types[layer] == OWN
        draft["latent.reuses_picks"] = lambda layer: types[layer] == SHARED

    def _types(self, fields: Fields, layers: int) -> list[str]:
        if listed := fields.get("indexer_types", list_of(text), None):
            return list(listed)
        if pattern := fields.get("index_topk_pattern", list_of(text), None):
            words = pattern[0] if isinstance(fields.raw("index_topk_pattern"), str) else pattern
            return [{"F": OWN, "S": SHARED}.get(word, word) for word in words]
        period = max(fields.get("index_topk_freq", integer, 1), 1)
        offset = fields.get("index_skip_topk_offset", integer, 2)
        return [SHARED if max(layer - offset + 1, 0) % period else OWN for layer in range(layers)]

    def write(self, config: Config) -> Mapping[str, Any]:
        reuses = [layer.first(LatentAttention).reuses_picks for layer in config.layers]
        values: dict[str, Any] = {"indexer_types": [SHARED if each else OWN for each in reuses]}
        if any(reuses):
            values["index_topk_pattern"] = "".join("S" if each else "F" for each in reuses)  # as servers read it
        return values


def with_unused_indexers_left_out(naming: Naming, config: Config) -> Naming:
    """A layer that reuses another's picks may have an indexer stored all the same. transformers ignores it."""
    reusing = [str(index) for index, layer in enumerate(config.layers) if layer.first(LatentAttention).reuses_picks]
    unused = rf"layers\.({'|'.join(reusing)})\.self_attn\.indexer\..+"
    return deepseek.without_drafting_layer(replace(naming, buffers=f"{naming.buffers}|{unused}"), config)


def namings(interleaving: InterleaveRope) -> list[Naming]:
    modules = deepseek.MODULES | {
        "attn.indexer.q": "self_attn.indexer.wq_b",
        "attn.indexer.k": "self_attn.indexer.wk",
        "attn.indexer.k_norm": "self_attn.indexer.k_norm",
        "attn.indexer.head_weights": "self_attn.indexer.weights_proj",
    }
    return [
        replace(names.having(modules, interleaving), adapt=with_unused_indexers_left_out)
        for names in deepseek.EXPERT_NAMES
    ]


INDEXER = (
    Key("index_n_heads", "indexer.heads"),
    Key("index_head_dim", "indexer.head_dim"),
    Key("index_topk", "indexer.picks"),
)
RULES: tuple[Rule, ...] = (
    *deepseek.DECODER,
    *INDEXER,
    Requires("rope_interleave", True),
    Requires("mlp_bias", False),
    grouped_sigmoid_routing(SharedExperts()),
    MlpLayerTypes(dense_first),
)

DEEPSEEK_V32 = Family(
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    {**deepseek.DEEPSEEK_V3.defaults, "max_position_embeddings": 163840}
    | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048},
    # transformers ignores the last three, and servers do not.
    (
        *RULES,
        Requires("indexer_rope_interleave", False),
        Requires("index_topk_freq", 1),
        Requires("index_topk_pattern", None),
    ),
    namings(InterleaveRope(but="attn.indexer.")),
    deepseek.FIXED | {"latent.indexer": True},
    ships_code=True,
    harmless=["head_dim", "layer_types"],  # transformers overwrites the first, and has one value for the second.
    synonyms=dict.fromkeys(("num_local_experts", "num_experts"), "n_routed_experts"),
)

GLM_MOE_DSA = replace(
    DEEPSEEK_V32,
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    defaults={**DEEPSEEK_V32.defaults, "vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288}
    | {"num_hidden_layers": 78, "num_attention_heads": 64, "num_key_value_heads": 64, "rms_norm_eps": 1e-5}
    | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
    | {"n_group": 1, "topk_group": 1, "max_position_embeddings": 202752},
    rules=(*RULES, SharedIndexers(), Requires("indexer_rope_interleave", True, written=True)),
    namings=namings(InterleaveRope()),
    fixed=deepseek.FIXED,
)

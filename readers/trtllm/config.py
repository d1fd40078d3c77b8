"""The keys of config.json that every class shares: the split into ranks, quantisation, and those that nothing reads."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...common import limits
from ...common.coded import Coded
from ...common.errors import InputError, UnsupportedError, suggestion
from ...common.fields import Fields, boolean, count, integer, list_of, text
from ...tensors.dtypes import BF16, F16, F32, DType
from .classes import read_class
from .graph import GATED, Graph

_DTYPES = {"float16": F16, "bfloat16": BF16, "float32": F32}
_SCHEMES = (None, "W8A16", "W4A16", "W4A16_AWQ", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4")

_REMARKS = """producer rank decoder rmsnorm lm_head_bias model_name logits_dtype runtime_defaults seq_length bias
    tie_word_embeddings share_embedding_table disable_weight_only_quant_plugin has_partial_lora_mask inter_layernorms
    gpt_variant apply_query_key_layer_scaling max_prompt_embedding_table_size max_lora_rank use_prompt_tuning
    qk_layernorm moe_intermediate_size moe_shared_expert_intermediate_size num_labels rotary_base rotary_scaling
    original_max_position_embeddings position_embedding_type embedding_sharding_dim use_parallel_embedding"""
"""Keys that change no arithmetic in a class that does not ask for them."""
_INNER_REMARKS = {
    "mapping": "rank gpus_per_node cp_config attn_tp_size attn_cp_size enable_lm_head_tp_in_adp",
    "quantization": "smoothquant_val clamp_val use_meta_recipe mamba_ssm_cache_dtype",
    "moe": """num_experts top_k normalization_mode sparse_mixer_epsilon tp_mode device_limited_n_group
        device_limited_topk_group device_limited_routed_scaling_factor""",
}
_INERT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier"), (1,)),
    "apply_residual_connection_post_layernorm": (False,),
    **dict.fromkeys(("mup_width_multiplier", "rotary_pct", "q_scaling"), (1,)),
    **dict.fromkeys(("residual_mlp", "remove_duplicated_kv_heads", "fc_after_embed", "use_logn_attn"), (False,)),
    **dict.fromkeys(("attn_bias", "mlp_bias", "is_pruned", "inner_layernorm", "norm_before_bmm1"), (False,)),
    **dict.fromkeys(("use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("layer_idx_offset", "max_draft_len", "moe.shared_expert_intermediate_size"), (0,)),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "mapping.moe_cluster_size": (1, -1),
    "mapping.enable_attention_dp": (False,),
}
"""Keys that change the model in ways that are not read here, with the values at which they do nothing."""
_FOREIGN = {
    "rope_theta": "rotary_base",
    "rope_scaling": "rotary_scaling",
    "rms_norm_eps": "norm_epsilon",
    "head_dim": "head_size",
    "partial_rotary_factor": "rotary_pct",
    "attention_bias": "attn_bias",
}
"""Hugging Face's spellings, which the loader ignores."""


@dataclass(frozen=True)
class Split:
    tp: int
    pp: int
    moe_tp: int
    moe_ep: int
    embedding_axis: int | None


@dataclass(frozen=True)
class DeclaredQuantization:
    scheme: str | None
    group: int
    scales_inputs: bool
    excluded: tuple[str, ...]
    kv_cache: str | None
    has_zeros: bool

    def scheme_of(self, module: str) -> str | None:
        return None if any(fnmatch.fnmatchcase(module, pattern) for pattern in self.excluded) else self.scheme


@dataclass(frozen=True)
class Checkpoint:
    graph: Graph
    fused_mlp: bool
    """Whether the `fc` of a dense MLP holds [up; gate]."""
    scrambled_mlp: bool
    """Whether the ranks hold plain blocks of that, though the graph takes each to hold a slice of both halves."""
    dtype: DType
    split: Split
    quantization: DeclaredQuantization
    warnings: tuple[str, ...]


def read_checkpoint_config(fields: Fields) -> Checkpoint:
    graph = read_class(fields)
    dtype = fields.get("dtype", text)
    if dtype not in _DTYPES:
        raise InputError(f"{fields.origin}: {dtype} is no dtype of a checkpoint. {suggestion(dtype, _DTYPES)}")
    split = _read_split(fields, graph.embedding_axes)
    if split.pp > 1 and not graph.has_pipeline:
        raise InputError(
            f"{fields.origin}: {fields.raw('architecture')} cannot run with pp > 1. Export it with --pp 1."
        )
    for fault in _split_faults(graph.config, split):
        raise InputError(f"{fields.origin}: {fault}. Export the model again with another split.")
    quantization = _read_quantization(fields.section("quantization"))
    if quantization.scheme not in (None, "W8A16", "W4A16", "W4A16_AWQ", "FP8") and graph.config.find(Experts):
        raise UnsupportedError(
            f"{fields.origin}: experts in {quantization.scheme} cannot be read. Use the unquantised model."
        )
    warnings = tuple(_unread_keys(fields))
    fused_mlp = fields.raw("hidden_act") in GATED and not graph.keeps_gate_apart
    is_scrambled = fused_mlp and split.tp > 1 and _cuts_plain_blocks(fields, graph)
    return Checkpoint(graph, fused_mlp, is_scrambled, _DTYPES[dtype], split, quantization, warnings)


def _cuts_plain_blocks(fields: Fields, graph: Graph) -> bool:
    """Whether the writer cuts a fused MLP as any other matrix.

    ModelOpt, which names itself, does so for both classes whose source is fused. NVIDIA's converter, which saves every
    key of its config class, does so for Phi-3.
    """
    if "producer" in fields.values:
        return graph.family in ("phi3", "glm")
    return graph.family == "phi3" and "rotary_embedding_dim" in fields.values


def _read_split(fields: Fields, embedding_axes: tuple[int, ...]) -> Split:
    mapping = fields.section("mapping")
    tp, pp, cp, world = (mapping.get(f"{kind}_size", count, 1) for kind in ("tp", "pp", "cp", "world"))
    limits.within(f"The world size in {fields.origin}", world, limits.TENSORS)
    if world != tp * pp * cp:
        raise InputError(f"{fields.origin}: mapping.world_size is {world}, but tp x pp x cp is {tp * pp * cp}.")
    moe_tp, moe_ep = (mapping.get(f"moe_{kind}_size", integer, -1) for kind in ("tp", "ep"))
    if moe_ep < 1:
        moe_ep = tp // moe_tp if moe_tp > 0 else 1
    if moe_tp < 1:
        moe_tp = tp // moe_ep
    if moe_tp * moe_ep != tp:
        raise InputError(f"{fields.origin}: mapping.moe_tp_size x moe_ep_size must be tp_size, which is {tp}.")
    axis = fields.get("embedding_sharding_dim", integer, 0)
    if axis not in (0, 1):
        raise InputError(f"{fields.origin}: embedding_sharding_dim must be 0 or 1, not {axis}.")
    if embedding_axes and axis not in embedding_axes:
        axis = embedding_axes[0]
    parallel = bool(embedding_axes) or fields.get("use_parallel_embedding", boolean, False)
    return Split(tp, pp, moe_tp, moe_ep, axis if parallel else None)


def _split_faults(config: Config, split: Split) -> Iterator[str]:
    attention, experts = config.find(Attention), config.find(Experts)
    shares = [((attention or config.first(LatentAttention)).heads, "heads", split.tp)]
    if not config.layers[0].experts:
        shares.append((config.layers[0].mlp.width, "MLP channels", split.tp))
    if attention and split.tp % attention.kv_heads:
        shares.append((attention.kv_heads, "kv heads", split.tp))
    if experts:
        shares += [(experts.expert.width, "MLP channels", split.moe_tp), (experts.count, "experts", split.moe_ep)]
    if experts and experts.shared:
        shares.append((experts.shared.width, "shared MLP channels", split.tp))
    if split.embedding_axis == 1:
        shares.append((config.hidden_size, "embedding columns", split.tp))
    for total, what, ranks in shares:
        if total % ranks:
            yield f"{total} {what} do not divide among {ranks} ranks"
    if split.pp > len(config.layers):
        yield f"{len(config.layers)} layers cannot fill {split.pp} stages"


def _read_quantization(fields: Fields) -> DeclaredQuantization:
    scheme, kv_cache = fields.get("quant_algo", text, None), fields.get("kv_cache_quant_algo", text, None)
    if scheme not in _SCHEMES:
        reason = "are packed for one kind of GPU" if "GPTQ" in (scheme or "") else "are in a form that is not read"
        raise UnsupportedError(f"{fields.origin}: weights in {scheme} {reason}. Use the unquantised model.")
    if kv_cache not in (None, "FP8", "INT8"):
        raise UnsupportedError(f"{fields.origin}: {kv_cache} is no known kv_cache_quant_algo. Write FP8, INT8 or null.")
    return DeclaredQuantization(
        scheme,
        fields.get("group_size", integer, 128),
        fields.get("pre_quant_scale", boolean, False),
        fields.get("exclude_modules", list_of(text), ()),
        kv_cache,
        fields.get("has_zero_point", boolean, False),
    )


def _unread_keys(fields: Fields) -> Iterator[str]:
    """The loader takes any key, so a misspelt one leaves a default in force."""
    for section, remarks in _INNER_REMARKS.items():
        inner = fields.section(section)
        known = {*remarks.split(), *(key.removeprefix(inner.prefix) for key in fields.asked if inner.prefix in key)}
        for key in _strangers(inner, known):
            raise InputError(f"{fields.origin}: {section}.{key} is no key of a checkpoint. {suggestion(key, known)}")
    known = fields.asked | set(_REMARKS.split())
    for key in _strangers(fields, known):
        meant = _FOREIGN.get(key) or next(iter(difflib.get_close_matches(key, known, 1, 0.8)), None)
        if meant in fields.asked and meant not in fields.values:
            raise InputError(f"{fields.origin}: TensorRT-LLM ignores the key {key}. Did you mean {meant}?")
        yield Coded("unknown-key", f"{fields.origin} has the key {key}, which is unknown and was ignored.")


def _strangers(fields: Fields, known: Collection[str]) -> Iterator[str]:
    for key, value in fields.values.items():
        name = fields.prefix + key
        if name in fields.asked or key in known or value is None:
            continue
        if name not in _INERT:
            yield key
        elif value not in _INERT[name]:
            raise UnsupportedError(
                f"{fields.origin} sets {name} to {value}, which weightcast cannot honour in this architecture. "
                "Use the model that the checkpoint was made from."
            )

"""Megatron-LM's `args`, and the same settings as NeMo 2 and Megatron Bridge write them in YAML."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ....canonical.config import Config
from ....canonical.parts.rope import LinearScaling, Llama3Scaling, Rope, RopeScaling
from ....common.errors import InputError
from ....common.fields import Fields, boolean, count, integer, list_of, number, text
from ....families.rules import Draft
from ....runtime_formats.torch.reader import Record
from ....storage.location import Location
from ....tensors.dtypes import BF16, F16, DType
from ..saved import Settings, find_yaml, layer_count, refuse_unless

_NEUTRAL = {
    **dict.fromkeys(("multi_latent_attention", "qk_l2_norm", "attention_output_gate", "is_hybrid_model"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "quick_geglu", "openai_gelu", "use_mup"), False),
    **dict.fromkeys(("moe_router_enable_expert_bias", "moe_apply_probs_on_input", "glu_linear_offset"), False),
    **dict.fromkeys(("no_rope_freq", "window_attn_skip_freq", "experimental_attention_variant"), None),
    **dict.fromkeys(("activation_func_clamp_value", "hybrid_override_pattern", "mtp_num_layers"), None),
    **dict.fromkeys(("moe_mlp_glu_interleave_size", "moe_shared_expert_intermediate_size", "moe_latent_size"), None),
    **dict.fromkeys(("moe_router_num_groups", "moe_router_topk_limited_devices", "attn_logit_softcapping"), None),
    **dict.fromkeys(("activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear"), None),
    "moe_shortcut_connection": False,
    "moe_router_score_function": "softmax",
    "softmax_type": "vanilla",
}
_PLAIN_CLASS = re.compile(
    r"(.*\.)?(GPTConfig|GPTModelProvider|(Llama[23]|LlamaModel|Mistral|Mixtral|Qwen[23][C5MP])\w*)"
)
"""The config classes whose fields say all. Others, such as Gemma's, add arithmetic in their code."""
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu-erf", "squared_relu": "relu2"}


def arguments(state: Any, origin: object) -> Fields | None:
    """The `args` of a checkpoint's common state."""
    args = state.get("args") if isinstance(state, dict) else None
    values = args.state if isinstance(args, Record) else args
    return Fields(values, f"the args in {origin}") if isinstance(values, dict) and "num_layers" in values else None


def from_arguments(args: Fields) -> Settings:
    """Megatron-LM turns its arguments into the fields that the others store, and so does this."""
    is_gated = args.get("swiglu", boolean, False)
    ungated = "squared_relu" if args.get("squared_relu", boolean, False) else "gelu"
    values = {
        **args.values,
        "gated_linear_unit": is_gated,
        "activation_func": "silu" if is_gated else ungated,
        "bias_activation_fusion": args.raw("bias_gelu_fusion"),
        "layernorm_epsilon": _first(args, "layernorm_epsilon", "norm_epsilon"),
        "layernorm_zero_centered_gamma": args.raw("layernorm_zero_centered_gamma") or args.raw("apply_layernorm_1p"),
        "num_query_groups": args.raw("num_query_groups") if args.get("group_query_attention", boolean, False) else None,
        "num_moe_experts": args.raw("num_experts"),
        "rope_scaling": args.raw("use_rope_scaling"),
        "seq_len_interpolation_factor": args.raw("rotary_seq_len_interpolation_factor"),
        "seq_length": _first(args, "max_position_embeddings", "seq_length"),
        "share_embeddings_and_output_weights": not args.get("untie_embeddings_and_output_weights", boolean, False),
    }
    return _settings(Fields(values, args.origin), is_plain=not args.raw("spec"))


def from_yaml(folders: Iterable[Location]) -> Settings | None:
    folders = list(folders)
    for name, key in (("run_config.yaml", "model"), ("model.yaml", "config")):
        if file := find_yaml(folders, name):
            fields = file.section(key)
            return _settings(fields, is_plain=bool(_PLAIN_CLASS.fullmatch(fields.get("_target_", text, ""))))
    return None


def _settings(fields: Fields, is_plain: bool) -> Settings:
    refuse_unless(fields, _NEUTRAL, "Megatron")
    if fields.raw("position_embedding_type") != "learned_absolute":
        refuse_unless(fields, {"position_embedding_type": "rope"}, "Megatron")
    if fields.raw("normalization") != "LayerNorm":
        refuse_unless(fields, {"normalization": "RMSNorm"}, "Megatron")
    if fields.raw("moe_router_load_balancing_type") == "sinkhorn":  # It also changes the routing of inference.
        refuse_unless(fields, {"moe_router_load_balancing_type": None}, "Megatron")
    try:
        config, doubt = (_config(fields), "") if is_plain else (None, "names a model class with code of its own")
    except InputError as error:
        config, doubt = None, f"is incomplete ({str(error).removeprefix(fields.origin).partition('. ')[0].strip(': ')})"
    return Settings(
        fields.origin,
        config,
        doubt,
        _dtype(fields),
        adjacent_pairs=fields.get("rotary_interleaved", boolean, False),
        norms_less_one=fields.get("layernorm_zero_centered_gamma", boolean, False),
        most_padding=_most_padding(fields),
        tokens=fields.get("vocab_size", count, None),
    )


def _config(fields: Fields) -> Config:
    has_bias = fields.get("add_bias_linear", boolean)
    window = fields.get("window_size", list_of(integer), (-1,))
    draft = Draft(
        {
            "layers": layer_count(fields, "num_layers"),
            "hidden_size": fields.get("hidden_size", count),
            "context": fields.get("seq_length", count),
            "embedding.vocab_size": fields.get("vocab_size", count, None) or fields.get("padded_vocab_size", count),
            "head.tied": fields.get("share_embeddings_and_output_weights", boolean),
            "norm.kind": "rms" if fields.get("normalization", text) == "RMSNorm" else "layer",
            "norm.eps": fields.get("layernorm_epsilon", number),
            "mlp.width": fields.get("ffn_hidden_size", count),
            "mlp.gated": fields.get("gated_linear_unit", boolean),
            "mlp.activation": _activation(fields, has_bias),
            "mlp.bias": has_bias,
            "attention.heads": fields.get("num_attention_heads", count),
            "attention.kv_heads": fields.get("num_query_groups", count, None),
            "attention.head_dim": fields.get("kv_channels", count, None),
            "attention.qkv_bias": has_bias or fields.get("add_qkv_bias", boolean, False),
            "attention.out_bias": has_bias,
            "attention.qk_norm": fields.get("qk_layernorm", boolean, False),
            "attention.scale": fields.get("softmax_scale", number, None),
            "attention.window": window[0] + 1 if window and window[0] >= 0 else None,  # It counts the earlier tokens.
        }
    )
    if fields.get("position_embedding_type", text) == "rope":
        dims = int(draft.head_dim * fields.get("rotary_percent", number, 1.0))
        draft["attention.rope"] = Rope(fields.get("rotary_base", number), dims, _scaling(fields))
    else:
        draft["embedding.learned_positions"] = True
    if total := fields.get("num_moe_experts", count, None):
        _add_experts(draft, fields, total)
    return draft.config()


def _add_experts(draft: Draft, fields: Fields, total: int) -> None:
    """`moe_layer_freq` is a period, or a 0 or 1 for each layer."""
    sparse = fields.get("moe_layer_freq", list_of(integer), (1,))
    if not isinstance(fields.raw("moe_layer_freq"), list):
        sparse = tuple(layer % max(1, sparse[0]) == 0 for layer in range(draft["layers"]))
    draft["experts.count"] = lambda layer: total if any(sparse[layer : layer + 1]) else None
    draft["experts.active"] = fields.get("moe_router_topk", count)
    draft["experts.expert.width"] = fields.get("moe_ffn_hidden_size", count, None)
    draft["experts.router.renormalize"] = not fields.get("moe_router_pre_softmax", boolean, False)
    draft["experts.router.scale"] = fields.get("moe_router_topk_scaling_factor", number, None)


def _activation(fields: Fields, has_bias: bool) -> str:
    """YAML names a function by its `_target_`. The kernel that fuses GELU with a bias has the tanh form."""
    stated = fields.raw("activation_func")
    name = str(stated.get("_target_") if isinstance(stated, dict) else stated).rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise InputError(f"{fields.origin} gives no known activation_func. Add it to that file.")
    is_fused = name == "gelu" and has_bias and fields.get("bias_activation_fusion", boolean, False)
    return "gelu-tanh" if is_fused else _ACTIVATIONS[name]


def _scaling(fields: Fields) -> RopeScaling | None:
    if "old_context_len" in fields and "scale_factor" in fields:  # NeMo's Llama 3.1 and 3.2
        low, high = (fields.get(f"{end}_freq_factor", number) for end in ("low", "high"))
        return Llama3Scaling(fields.get("scale_factor", number), fields.get("old_context_len", count), low, high)
    if fields.get("rope_scaling", boolean, False):
        return Llama3Scaling(fields.get("rope_scaling_factor", number, 8.0), 8192)
    factor = fields.get("seq_len_interpolation_factor", number, 1.0)
    return None if factor == 1 else LinearScaling(factor)


def _most_padding(fields: Fields) -> int | None:
    multiple = fields.get("make_vocab_size_divisible_by", count, None)
    return multiple and multiple * fields.get("tensor_model_parallel_size", count, 1) - 1


def _dtype(fields: Fields) -> DType | None:
    return BF16 if fields.get("bf16", boolean, False) else F16 if fields.get("fp16", boolean, False) else None


def _first(fields: Fields, *keys: str) -> Any:
    return next((value for value in map(fields.raw, keys) if value is not None), None)

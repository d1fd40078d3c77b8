"""What each model class of TensorRT-LLM computes from its config, with the class's own defaults."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.embedding import Embedding, LmHead
from ...canonical.parts.experts import Experts, Router
from ...canonical.parts.mlp import Activation, Mlp
from ...canonical.parts.norm import Norm, layer_norm
from ...canonical.parts.wiring import Wiring
from ...common import limits
from ...common.errors import InputError, UnsupportedError, suggestion
from ...common.fields import Fields, boolean, count, integer, number, text
from .rope import read_long_rope, read_rope

_TANH_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "openai-gelu")
_PLAIN: dict[str, Activation] = {"silu": "silu", "relu": "relu", "squared-relu": "relu2"}
_PLAIN.update(dict.fromkeys(_TANH_GELUS, "gelu-tanh"))
_FUSED: dict[str, Activation] = {"swiglu": "silu", "fast-swiglu": "silu", "geglu": "gelu-tanh"}
"""These names split their input in two."""


@dataclass(frozen=True)
class Graph:
    config: Config
    family: str | None = None
    fused_mlp: bool = False
    has_pipeline: bool = True
    always_splits_embedding: bool = False


def read_class(fields: Fields) -> Graph:
    name = fields.get("architecture", text)
    if name in ("EncoderModel", "DecoderModel", "WhisperEncoder"):
        raise UnsupportedError(f"{fields.origin} is half of an encoder-decoder ({name}). Only decoders can be read.")
    if name not in _CLASSES:
        raise UnsupportedError(f"{fields.origin}: the architecture {name} cannot be read. {suggestion(name, _CLASSES)}")
    family, read = _CLASSES[name]
    graph = read(fields)
    experts, attention = graph.config.layers[0].experts, graph.config.layers[0].attention
    dims = attention.rope.dims if attention.rope else None
    for key in ("rotary_embedding_dim", "rotary_dim"):
        if fields.get(key, integer, dims) != dims and dims:
            raise InputError(f"{fields.origin}: {key} contradicts the {dims} channels that {name} rotates. Remove it.")
    if family == "mixtral" or (experts and family in ("llama", "mistral")):
        family = "mixtral" if experts else "mistral"
    return replace(graph, family=graph.family or family, fused_mlp=fields.raw("hidden_act") in _FUSED)


def _llama(fields: Fields) -> Graph:
    bias = fields.get("attn_bias", boolean, False)
    attention = _attention(fields)
    attention = replace(attention, rope=read_rope(fields, attention.head_dim), qkv_bias=bias, out_bias=bias)
    return Graph(_config(fields, attention, _gated_mlp(fields, "intermediate_size"), _rms(fields)))


def _qwen(fields: Fields) -> Graph:
    kind, kinds = fields.get("qwen_type", text), ("qwen2", "qwen3", "qwen3_moe")
    fields.get("seq_length", count)
    if kind not in kinds:
        raise UnsupportedError(f"{fields.origin}: the qwen_type {kind} cannot be read. {suggestion(kind, kinds)}")
    attention = _attention(fields)
    attention = replace(
        attention,
        rope=read_rope(fields, attention.head_dim),
        qkv_bias=fields.get("attn_bias", boolean, True),
        qk_norm=None if kind == "qwen2" else _rms(fields).norm,
    )
    mlp = _gated_mlp(fields, "moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size")
    fields.raw("intermediate_size")
    return Graph(_config(fields, attention, mlp, _rms(fields)), family=kind)


def _gemma(fields: Fields) -> Graph:
    config = _llama(fields).config
    return Graph(config.with_embedding(scale=math.sqrt(config.hidden_size)), always_splits_embedding=True)


def _gemma2(fields: Fields, has_attention_cap: bool = True) -> Graph:
    graph = _gemma(fields)
    scale = fields.get("query_pre_attn_scalar", count) ** -0.5
    cap = fields.get("attn_logit_softcapping", number, None) if has_attention_cap else None
    config = graph.config.map_attention(lambda attention: replace(attention, scale=scale, soft_cap=cap or None))
    config = config.with_head(soft_cap=fields.get("final_logit_softcapping", number, None) or None)
    layer = replace(config.wiring, output_norms=True).layer(*config.layers[0].ops)
    return replace(graph, config=replace(config, layers=(layer,) * len(config.layers)))


def _gemma3(fields: Fields) -> Graph:
    graph = _gemma2(fields, has_attention_cap=False)
    config = graph.config.map_attention(lambda attention: replace(attention, qk_norm=graph.config.wiring.norm))
    full, period = config.layers[0], fields.get("_sliding_window_pattern", count)
    assert full.attention.rope
    rope = replace(full.attention.rope, theta=fields.get("rope_local_base_freq", number))
    window = fields.get("sliding_window", count, None)
    local = full.map(Attention, lambda attention: replace(attention, rope=rope, window=window))
    layers = tuple(local if (index + 1) % period else full for index in range(len(config.layers)))
    return replace(graph, config=replace(config, layers=layers))


def _phi(fields: Fields) -> Graph:
    attention = _biased(_attention(fields, own_kv_heads=False, own_head_size=False))
    rope = read_rope(fields, int(attention.head_dim * fields.get("rotary_pct", number)), scalable=False)
    wiring = Wiring(_fixed_layer_norm(fields), "parallel")
    config = _config(fields, replace(attention, rope=rope), _plain_mlp(fields, True), wiring)
    return Graph(config.with_head(bias=True), has_pipeline=False)


def _phi3(fields: Fields) -> Graph:
    attention = _attention(fields, own_head_size=False)
    dims = int(attention.head_dim * fields.get("rotary_pct", number))
    is_long = fields.raw("position_embedding_type") == "long_rope"
    rope = read_long_rope(fields, dims) if is_long else read_rope(fields, dims, scalable=False)
    config = _config(fields, replace(attention, rope=rope), _plain_mlp(fields, False), _rms(fields))
    return Graph(config, has_pipeline=False)


def _gpt(fields: Fields) -> Graph:
    if fields.get("gpt_variant", text, "gpt2") != "gpt2" or fields.get("qk_layernorm", boolean, False):
        raise UnsupportedError(f"{fields.origin}: of the GPT variants only gpt2 can be read. Use the original model.")
    bias, attention = fields.get("bias", boolean, True), _attention(fields)
    if (divisor := fields.get("q_scaling", number, 1.0)) != 1:
        attention = replace(attention, scale=attention.score_scale / (divisor or math.nan))
    if fields.get("position_embedding_type", text, "learned_absolute") != "learned_absolute":
        dims = int(attention.head_dim * fields.get("rotary_pct", number, 1.0))
        attention = replace(attention, rope=read_rope(fields, dims))
    wiring = Wiring(layer_norm(_rms(fields).norm.eps))
    config = _config(fields, _biased(attention) if bias else attention, _plain_mlp(fields, bias), wiring)
    return Graph(config.with_embedding(scale=fields.get("embedding_scale", number, 1.0)))


def _opt(fields: Fields) -> Graph:
    if fields.get("position_embedding_type", text, "learned_absolute") != "learned_absolute":
        raise InputError(f"{fields.origin}: OPT needs the position_embedding_type learned_absolute. Correct it.")
    wiring = Wiring(_fixed_layer_norm(fields), "pre" if fields.get("do_layer_norm_before", boolean, False) else "post")
    attention = _biased(_attention(fields, own_kv_heads=False, own_head_size=False))
    return Graph(_config(fields, attention, _plain_mlp(fields, True), wiring), has_pipeline=False)


_CLASSES: dict[str, tuple[str | None, Callable[[Fields], Graph]]] = {
    "LlamaForCausalLM": ("llama", _llama),
    "MistralForCausalLM": ("mistral", _llama),
    "MixtralForCausalLM": ("mixtral", _llama),
    **dict.fromkeys(("Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "QWenForCausalLM"), (None, _qwen)),
    "GemmaForCausalLM": ("gemma", _gemma),
    "Gemma2ForCausalLM": ("gemma2", _gemma2),
    "Gemma3ForCausalLM": ("gemma3_text", _gemma3),
    "PhiForCausalLM": ("phi", _phi),
    "Phi3ForCausalLM": ("phi3", _phi3),
    **dict.fromkeys(("GPTForCausalLM", "GPT2LMHeadModel"), ("gpt2", _gpt)),
    "OPTForCausalLM": ("opt", _opt),
}


def _config(fields: Fields, attention: Attention, mlp: Mlp | Experts, wiring: Wiring) -> Config:
    layers = fields.get("num_hidden_layers", count)
    limits.within(f"The layer count in {fields.origin}", layers, limits.LAYERS)
    embedding = Embedding(fields.get("vocab_size", count), learned_positions=attention.rope is None)
    context = fields.get("max_position_embeddings", count)
    stack = (wiring.layer(attention, mlp),) * layers
    final_norm = None if wiring.placement == "post" else wiring.norm
    return Config(fields.get("hidden_size", count), context, embedding, stack, final_norm, LmHead())


def _attention(fields: Fields, own_kv_heads: bool = True, own_head_size: bool = True) -> Attention:
    heads = fields.get("num_attention_heads", count)
    plain = Attention(heads, heads, fields.get("hidden_size", count) // heads)
    kv_heads, head_dim = fields.get("num_key_value_heads", count, heads), fields.get("head_size", count, plain.head_dim)
    if (kv_heads != heads and not own_kv_heads) or (head_dim != plain.head_dim and not own_head_size):
        raise InputError(
            f"{fields.origin}: {fields.raw('architecture')} ignores num_key_value_heads or head_size, "
            "and here that would change the model. Export it to another target."
        )
    return Attention(heads, kv_heads, head_dim)


def _biased(attention: Attention) -> Attention:
    return replace(attention, qkv_bias=True, out_bias=True)


def _rms(fields: Fields) -> Wiring:
    return Wiring(Norm(eps=fields.get("norm_epsilon", number, 1e-5)))


def _fixed_layer_norm(fields: Fields) -> Norm:
    """Phi and OPT do not pass norm_epsilon on."""
    fields.raw("norm_epsilon")
    return layer_norm(1e-5)


def _width(fields: Fields, key: str = "intermediate_size") -> int:
    return fields.get(key, count, 4 * fields.get("hidden_size", count))


def _activation(fields: Fields, known: dict[str, Activation]) -> Activation:
    name = fields.get("hidden_act", text, "gelu")
    if name not in known:
        raise InputError(f"{fields.origin}: hidden_act cannot be {name} in this model. {suggestion(name, known)}")
    return known[name]


def _plain_mlp(fields: Fields, bias: bool, width: str = "intermediate_size") -> Mlp:
    """One `fc`, which is gated if the activation splits it."""
    activation = _activation(fields, _PLAIN | _FUSED)
    return Mlp(_width(fields, width), activation, gated=fields.raw("hidden_act") in _FUSED, bias=bias)


def _gated_mlp(fields: Fields, width: str) -> Mlp | Experts:
    moe, bias = fields.section("moe"), fields.get("mlp_bias", boolean, False)
    if not (experts := moe.get("num_experts", integer, 0)):
        return Mlp(_width(fields, width), _activation(fields, _PLAIN), bias=bias)
    mode = moe.get("normalization_mode", integer, 1)
    if mode not in (0, 1) or bias:
        raise UnsupportedError(f"{fields.origin}: experts with biases or a sparse mixer cannot be read.")
    return Experts(_plain_mlp(fields, bias, width), experts, moe.get("top_k", count), Router(renormalize=mode == 1))

"""The model that OpenNMT-py builds from a checkpoint's `opt`, with its defaults."""

from __future__ import annotations

import difflib
import math
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.embedding import Embedding, LmHead
from ...canonical.parts.mlp import Activation, Mlp
from ...canonical.parts.norm import Norm, layer_norm
from ...canonical.parts.positions import Alibi
from ...canonical.parts.rope import Rope
from ...canonical.parts.wiring import Placement, Wiring
from ...common import limits
from ...common.errors import InputError, UnsupportedError, suggestion
from ...common.fields import Fields, boolean, count, integer, number, text
from ...runtime_formats.checks import AGAIN

TABLE_ROWS = 5000
"""The rows of every position table."""
_ASSUMED_CONTEXT = 2048
_ACTIVATIONS: dict[str, tuple[Activation, bool]] = {
    "silu": ("silu", True),
    "gated-gelu": ("gelu-erf", True),
    "gelu": ("gelu-erf", False),
    "relu": ("relu", False),
}
"""With whether each is gated."""
_WITHOUT_DEFAULT = ("dropout", "optim", "freeze_word_vecs_enc", "freeze_word_vecs_dec")
_UNREAD: dict[str, tuple[str, tuple[Any, ...]]] = {
    "num_experts": ("experts, whose router sees its input before the norm", (0,)),
    "max_relative_positions": ("relative positions", (0, -1, -2)),
    "relative_positions_buckets": ("relative position buckets", (0,)),
    "copy_attn": ("copy attention", (False,)),
    "generator_function": ("sparsemax", ("softmax",)),
    "self_attn_type": ("average attention", ("scaled-dot", "scaled-dot-flash")),
    "quant_type": ("weights packed for a GPU", ("", "bnb_8bit", "bnb_FP4", "bnb_NF4")),  # Those pack on loading.
}
"""What cannot be read, with the values that do not ask for it."""
_NEIGHBOURS = ("enc_layers", "enc_hid_size", "src_word_vec_size", "share_embeddings", "position_encoding_type")
"""Real options that look like misspellings of ours."""


def read_options(opt: Fields, vocab_size: int) -> tuple[Config, bool]:
    """The config, and whether rope pairs adjacent channels."""
    _refuse_other_models(opt)
    hidden, layers = _size(opt, "hidden_size", "dec_hid_size", 500), _size(opt, "layers", "dec_layers", 2)
    limits.within(f"The layer count of {opt.origin}", layers, limits.LAYERS)
    if _size(opt, "word_vec_size", "tgt_word_vec_size", 500) != hidden:
        raise InputError(f"{opt.origin}: word_vec_size must equal hidden_size, which is {hidden}. {AGAIN}")
    attention, has_table = _attention(opt, hidden), opt.get("position_encoding", boolean, False)
    interleaved = opt.get("rotary_interleave", boolean, False) and attention.rope is not None
    if attention.rope and (has_table or (interleaved and attention.rope.dims != attention.head_dim)):
        raise InputError(
            f"{opt.origin}: OpenNMT-py cannot combine rope with position_encoding, or rotary_dim with "
            f"rotary_interleave. {AGAIN}"
        )
    embedding = Embedding(vocab_size, scale=math.sqrt(hidden) if has_table else 1.0, learned_positions=has_table)
    head = LmHead(tied=opt.get("share_decoder_embeddings", boolean, False), bias=True)
    context, mlp, wiring = TABLE_ROWS if has_table else _ASSUMED_CONTEXT, _mlp(opt), _wiring(opt)
    config = Config(hidden, context, embedding, (wiring.layer(attention, mlp),) * layers, wiring.norm, head)
    _refuse_misspellings(opt)
    return config, interleaved


def _refuse_other_models(opt: Fields) -> None:
    task, decoder = opt.get("model_task", text, "seq2seq"), opt.get("decoder_type", text, "rnn")
    if (task, decoder) != ("lm", "transformer_lm"):
        raise UnsupportedError(
            f"{opt.origin} is an encoder-decoder or recurrent model (model_task {task}, decoder_type {decoder}). "
            "Only transformer language models can be read."
        )
    for key, (what, harmless) in _UNREAD.items():
        if opt.raw(key) is not None and opt.raw(key) not in harmless:
            raise UnsupportedError(f"{opt.origin} uses {what} ({key}), which weightcast cannot read.")
    for key in _WITHOUT_DEFAULT:
        if key not in opt and key.replace("freeze", "fix") not in opt:
            raise InputError(f"{opt.origin}: opt lacks {key}, without which OpenNMT-py cannot load it. {AGAIN}")


def _refuse_misspellings(opt: Fields) -> None:
    """OpenNMT-py takes any field, so a misspelt one leaves a default in force."""
    absent = sorted(opt.asked - opt.values.keys() - {"fix_word_vecs_enc", "fix_word_vecs_dec"})
    for key in opt.values.keys() - opt.asked - set(_NEIGHBOURS):
        if meant := difflib.get_close_matches(str(key), absent, 1, 0.85):
            raise InputError(f"{opt.origin}: OpenNMT-py ignores the option {key}. Did you mean {meant[0]}?")


def _size(opt: Fields, both_sides: str, decoder_side: str, default: int) -> int:
    shared, own = opt.get(both_sides, integer, -1), opt.get(decoder_side, integer, default)
    return shared if shared > 0 else own


def _attention(opt: Fields, hidden: int) -> Attention:
    heads, bias = opt.get("heads", count, 8), opt.get("add_qkvbias", boolean, False)
    if hidden % heads:
        raise InputError(f"{opt.origin}: a hidden_size of {hidden} does not divide among {heads} heads. {AGAIN}")
    kv_heads = opt.get("num_kv", integer, 0) or (1 if opt.get("multiquery", boolean, False) else heads)
    rope = Rope(opt.get("rotary_theta", number, 10000.0), opt.get("rotary_dim", integer, 0) or hidden // heads)
    earlier = opt.get("sliding_window", integer, 0)
    return Attention(
        heads,
        kv_heads,
        hidden // heads,
        rope if opt.raw("max_relative_positions") == -1 else None,
        alibi=Alibi() if opt.raw("max_relative_positions") == -2 else None,
        qkv_bias=bias,
        out_bias=bias,
        window=earlier + 1 if earlier > 0 else None,  # The option does not count the token itself.
    )


def _mlp(opt: Fields) -> Mlp:
    name = opt.get("pos_ffn_activation_fn", text, "relu")
    if name not in _ACTIVATIONS:
        raise InputError(f"{opt.origin}: pos_ffn_activation_fn cannot be {name}. {suggestion(name, _ACTIVATIONS)}")
    return Mlp(opt.get("transformer_ff", count, 2048), *_ACTIVATIONS[name], bias=opt.get("add_ffnbias", boolean, False))


def _wiring(opt: Fields) -> Wiring:
    kind, parallel = opt.get("layer_norm", text, "standard"), opt.get("parallel_residual", boolean, False)
    if kind not in ("standard", "rms"):
        raise InputError(f"{opt.origin}: layer_norm must be standard or rms, not {kind}. {AGAIN}")
    side_by_side: Placement = "parallel" if opt.get("shared_layer_norm", boolean, False) else "parallel-own-norms"
    eps = opt.get("norm_eps", number, 1e-6)
    return Wiring(Norm(eps=eps) if kind == "rms" else layer_norm(eps), side_by_side if parallel else "pre")

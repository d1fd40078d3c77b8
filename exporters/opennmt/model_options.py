"""`opt`, the options from which OpenNMT-py builds its model."""

from __future__ import annotations

from argparse import Namespace

from ...canonical.config import Config

ACTIVATIONS = {
    ("silu", True): "silu",
    ("gelu-erf", True): "gated-gelu",
    ("gelu-tanh", True): "gated-gelu",
    ("gelu-erf", False): "gelu",
    ("gelu-tanh", False): "gelu",
    ("relu", False): "relu",
}
"""By activation and whether the MLP is gated."""
_ROTARY, _ALIBI, _NO_RELATIVE_POSITIONS = -1, -2, 0


def model_opt(config: Config) -> Namespace:
    """For a fitted config. Nothing is left to defaults: CTranslate2, which reads these files too, has other ones."""
    attention, mlp = config.layers[0].attention, config.layers[0].mlp
    rope, parallel = attention.rope, config.layers[0].parallel
    theta = float(rope.theta) if rope else 10000.0
    return Namespace(
        model_task="lm",
        encoder_type="transformer_lm",
        decoder_type="transformer_lm",
        self_attn_type="scaled-dot",
        dec_layers=len(config.layers),
        hidden_size=config.hidden_size,
        word_vec_size=config.hidden_size,
        heads=attention.heads,
        num_kv=0 if attention.kv_heads == attention.heads else attention.kv_heads,
        transformer_ff=mlp.width,
        pos_ffn_activation_fn=ACTIVATIONS[mlp.activation, mlp.gated],
        layer_norm="rms" if config.wiring.norm.kind == "rms" else "standard",
        norm_eps=float(config.wiring.norm.eps),
        parallel_residual=parallel,
        shared_layer_norm=config.wiring.placement == "parallel",
        add_qkvbias=attention.qkv_bias,
        add_ffnbias=mlp.bias,
        share_decoder_embeddings=config.head.tied,
        position_encoding=config.embedding.learned_positions,
        max_relative_positions=_ROTARY if rope else _ALIBI if attention.alibi else _NO_RELATIVE_POSITIONS,
        rotary_interleave=False,
        rotary_theta=int(theta) if theta.is_integer() else theta,
        rotary_dim=rope.dims if rope and rope.dims < attention.head_dim else 0,
        sliding_window=0,
        # Options of training, which the loader or onmt_train reads and has no default for.
        dropout=[0.0],
        optim="sgd",
        freeze_word_vecs_enc=False,
        freeze_word_vecs_dec=False,
        tensorboard_log_dir="runs/onmt",
    )

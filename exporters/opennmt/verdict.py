"""Which models OpenNMT-py can compute."""

from __future__ import annotations

from collections.abc import Iterator

from ...canonical.model import DecoderModel
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ..base import MissingFeatureError
from .model_options import ACTIVATIONS
from .options import OpenNmtOptions
from .rewrite import POSITIONS, fitted_head_dim

FEATURES = frozenset(
    {
        *("partial-rotary", "no-rope", "learned-positions", "qkv-bias", "output-bias", "mlp-bias", "head-bias"),
        *("ungated-mlp", "gelu-erf", "relu", "layer-norm", "parallel-block", "parallel-norms", "alibi"),
        *("head-size", "attention-scale", "norm-offset", "embedding-scale", "projected-embedding"),  # By `rewrite`,
        *("embedding-norm", "logit-scale", "residual-scale", "no-norm-gain", "no-norm-bias"),  # as are these.
        *("gelu-tanh", "sliding-window", "experts"),  # With a word from `check`.
    }
)


def check(model: DecoderModel, options: OpenNmtOptions) -> Iterator[str]:
    config = model.config
    attention, mlp = config.layers[0].attention, config.layers[0].mlp
    width = attention.heads * fitted_head_dim(config)
    if config.layers[0].experts:
        raise MissingFeatureError(
            "opennmt", ["experts"], "Its router reads the hidden state before the norm, so it picks other experts."
        )
    if (mlp.activation, mlp.gated) not in ACTIVATIONS:
        raise UnsupportedError(f"opennmt has no {'gated' if mlp.gated else 'ungated'} MLP with {mlp.activation}.")
    if width > config.hidden_size and config.wiring.norm.kind == "layer":
        raise MissingFeatureError("opennmt", ["head-size"], "Padding the hidden size would shift LayerNorm's mean.")
    if attention.alibi and attention.rope:
        raise MissingFeatureError("opennmt", ["alibi"], "It has ALiBi or rope, but not both.")
    if config.embedding.learned_positions and config.embedding.norm:
        raise MissingFeatureError("opennmt", ["embedding-norm"], "It cannot be folded in beside learned positions.")
    if config.embedding.learned_positions and (attention.rope or attention.alibi or width % 2):
        raise MissingFeatureError(
            "opennmt", ["learned-positions"], "It needs an even hidden size and no rope or ALiBi for them."
        )
    if any(layer.attention.in_effect(config.context).window for layer in config.layers):
        raise MissingFeatureError("opennmt", ["sliding-window"], "OpenNMT-py crashes when it generates past one.")

    if mlp.activation == "gelu-tanh":
        yield Coded(
            "other-gelu",
            "OpenNMT-py has only the erf form of GELU, and this model uses the tanh form: logits differ slightly.",
        )
    if config.embedding.learned_positions and config.context > POSITIONS:
        yield Coded(
            "context-cut",
            f"OpenNMT-py holds {POSITIONS} positions, so the export takes no more than that of {config.context}.",
        )

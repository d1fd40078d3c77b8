"""The arithmetic of `Layer`, and the table of that of each op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...canonical.parts.attention import Attention
from ...canonical.parts.base import Op
from ...canonical.parts.compressed_attention import CompressedAttention
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.layer import Layer
from ...canonical.parts.layer_inputs import LayerInputGate
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.ngrams import NgramEmbedding
from ...canonical.parts.short_conv import ShortConv
from ...tensors.dtypes import Array
from .attention import run_attention
from .compressed_attention import run_compressed_attention
from .convolution import run_short_conv
from .delta_net import run_delta_net
from .experts import run_experts
from .latent_attention import run_latent_attention
from .layer_inputs import run_layer_input_gate
from .mamba2 import run_mamba2
from .mlp import run_mlp
from .ngrams import run_ngram_embedding
from .state import State
from .streams import around_op
from .weights import Weights

ARITHMETIC: dict[type[Op], Callable[[Any, str, Array, Weights, State], Array]] = {
    Attention: run_attention,
    CompressedAttention: run_compressed_attention,
    DeltaNet: run_delta_net,
    Experts: run_experts,
    LatentAttention: run_latent_attention,
    LayerInputGate: run_layer_input_gate,
    Mamba2: run_mamba2,
    Mlp: run_mlp,
    NgramEmbedding: run_ngram_embedding,
    ShortConv: run_short_conv,
}


def run_layer(layer: Layer, name: str, x: Array, weights: Weights, state: State) -> Array:
    layer_input = normed = x
    for sublayer in layer.sublayers:
        op, norm_name = sublayer.op, f"{name}.{sublayer.norm_name}"
        merge: Callable[[Array], Array] = x.__add__
        if sublayer.streams:
            x, merge = around_op(sublayer.streams, f"{name}.{sublayer.streams_name}", x, weights)
        if sublayer.before:
            normed = weights.norm(norm_name, sublayer.before, layer_input if layer.parallel else x)
        elif not layer.parallel:
            normed = x
        result = ARITHMETIC[type(op)](op, f"{name}.{op.NAME}", normed, weights, state)
        if sublayer.after:
            result = weights.norm(f"{name}.{sublayer.out_norm_name}", sublayer.after, result)
        x = merge(result * sublayer.scale)
        if sublayer.on_sum:
            x = weights.norm(norm_name, sublayer.on_sum, x)
    return x * weights.whole(f"{name}.gain.weight") if layer.gain else x

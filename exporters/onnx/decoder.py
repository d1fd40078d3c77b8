"""The decoder's graph, built from its parts in standard operators."""

from __future__ import annotations

from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.base import Op
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mlp import Mlp
from ...runtime_formats.onnx import Graph, Value
from ...tensors.dtypes import DType
from .attention import AttentionBuilder
from .builder import BATCH, NEW, Builder
from .experts import mixture
from .mlp import mlp

FEATURES = frozenset(
    {"rope-scaling", "partial-rotary", "no-rope", "learned-positions", "head-size", "qkv-bias", "output-bias"}
    | {"qk-norm", "attention-scale", "sliding-window", "attention-soft-cap", "qkv-clip", "mixed-layers"}
    | {"ungated-mlp", "mlp-bias", "experts", "unnormalized-experts", "gelu-erf", "gelu-tanh", "quick-gelu", "relu"}
    | {"relu2", "layer-norm", "norm-offset", "post-norm", "parallel-block", "output-norms", "no-final-norm"}
    | {"embedding-scale", "projected-embedding", "head-bias", "logit-soft-cap"}
    | {"alibi", "alibi-max-bias", "scaled-alibi", "qk-norm-for-each-head", "latent-attention", "latent-attention-bias"}
    | {"embedding-norm", "logit-scale", "residual-scale", "parallel-norms", "mixed-norms", "no-norm-gain"}
    | {"no-norm-bias", "shared-experts", "shared-expert-gate", "sparse-mixer", "routing-scale", "grouped-routing"}
    | {"groups-by-best-expert"}
)


def decoder_graph(model: DecoderModel, dtype: DType) -> Graph:
    return _Decoder(model, dtype).build()


class _Decoder(Builder):
    def __init__(self, model: DecoderModel, dtype: DType) -> None:
        super().__init__(model, dtype)
        self.attention = AttentionBuilder(self)

    def build(self) -> Graph:
        self.graph.outputs.append(Value("logits", self.dtype, [BATCH, NEW, self.config.vocab_size]))
        x = self.embed()
        for index in range(len(self.config.layers)):
            x = self.layer(index, x)
        self.op("Identity", self.batched(self.head(x), self.config.vocab_size), name="logits")
        return self.graph

    def embed(self) -> str:
        embedding = self.config.embedding
        x = self.op("Gather", "embed.weight", self.reshape("input_ids", [-1]))
        x = self.scaled(x, embedding.scale)
        if embedding.projected_from:
            x = self.linear("project_in", x)
        if embedding.learned_positions:
            x = self.op("Add", x, self.op("Gather", "positions.weight", self.reshape(self.positions, [-1])))
        return self.norm("embed_norm", embedding.norm, x) if embedding.norm else x

    def head(self, x: str) -> str:
        embedding = self.config.embedding
        if self.config.final_norm:
            x = self.norm("final_norm", self.config.final_norm, x)
        if embedding.projected_from:
            x = self.linear("project_out", x)
        x = self.linear("head", x, weight="embed.weight" if self.config.head.tied else "")
        x = self.scaled(x, self.config.head.scale)
        if cap := self.config.head.soft_cap:
            x = self.op("Mul", self.op("Tanh", self.op("Div", x, self.number(cap))), self.number(cap))
        return x

    def layer(self, index: int, x: str) -> str:
        name, layer = f"layers.{index}", self.config.layers[index]
        layer_input = normed = x
        for sublayer in layer.sublayers:
            norm_name = f"{name}.{sublayer.norm_name}"
            if sublayer.before:
                normed = self.norm(norm_name, sublayer.before, layer_input if layer.parallel else x)
            elif not layer.parallel:
                normed = x
            result = self.run(sublayer.op, index, normed)
            if sublayer.after:
                result = self.norm(f"{name}.{sublayer.out_norm_name}", sublayer.after, result)
            x = self.op("Add", x, self.scaled(result, sublayer.scale))
            if sublayer.on_sum:
                x = self.norm(norm_name, sublayer.on_sum, x)
        return x

    def run(self, op: Op, index: int, x: str) -> str:
        match op:
            case Attention():
                return self.attention.plain(index, op, x)
            case LatentAttention():
                return self.attention.latent(index, op, x)
            case Experts():
                return mixture(self, f"layers.{index}.mlp", op, x)
            case Mlp():
                return mlp(self, f"layers.{index}.mlp", op, x)
        raise NotImplementedError(op)  # `FEATURES` lets no other op through.

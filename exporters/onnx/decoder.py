"""The decoder's graph, built from the config's features in standard operators.

Activations are [tokens, width], so that Gemm can multiply by the weights as the source stores them. They regain their
batch axis only for attention and the logits.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...canonical.model import Model
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.mlp import Activation, Mlp
from ...canonical.parts.norm import Norm
from ...runtime_formats.onnx import Graph, Value
from ...tensors.dtypes import F32, DType
from .positions import masks, rope_inputs, ropes, switch_length, usable_context

FEATURES = frozenset(
    {"rope-scaling", "partial-rotary", "no-rope", "learned-positions", "head-size", "qkv-bias", "output-bias"}
    | {"qk-norm", "attention-scale", "sliding-window", "attention-soft-cap", "qkv-clip", "mixed-layers"}
    | {"ungated-mlp", "mlp-bias", "experts", "unnormalized-experts", "gelu-erf", "gelu-tanh", "quick-gelu", "relu"}
    | {"relu2", "layer-norm", "norm-offset", "post-norm", "parallel-block", "output-norms", "no-final-norm"}
    | {"embedding-scale", "projected-embedding", "head-bias", "logit-soft-cap"}
)
I64 = np.dtype(np.int64)
BATCH, NEW, PAST, TOTAL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"


def decoder_graph(model: Model, dtype: DType) -> Graph:
    return _Decoder(model, dtype).build()


class _Decoder:
    def __init__(self, model: Model, dtype: DType) -> None:
        self.config, self.dtype = model.config, dtype
        self.graph = graph = Graph(weights={name: tensor.astype(dtype) for name, tensor in model.tensors.items()})
        self.op, self.constant = graph.op, graph.constant
        lengths = {"input_ids": NEW, "attention_mask": TOTAL, "position_ids": NEW}
        graph.inputs += [Value(name, I64, [BATCH, length]) for name, length in lengths.items()]
        self.batch_shape = self.op("Shape", "input_ids")
        # Callers that count positions from the mask give padding the position -1.
        self.positions = self.op("Max", "position_ids", self.constant(0))
        self.masks = masks(graph, [layer.attention.window for layer in self.config.layers])
        context = usable_context(self.config)
        self.ropes = {
            rope: rope_inputs(graph, f"rope.{index}", rope, self.positions, context, dtype)
            for index, rope in enumerate(ropes(self.config))
        }
        graph.metadata["context_length"] = str(context)
        if switches := {length for rope in self.ropes if (length := switch_length(rope, context))}:
            graph.metadata["rope_switch_lengths"] = " ".join(map(str, sorted(switches)))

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
        if embedding.scale != 1:
            x = self.op("Mul", x, self.number(embedding.scale))
        if embedding.projected_from:
            x = self.linear("project_in", x)
        if embedding.learned_positions:
            x = self.op("Add", x, self.op("Gather", "positions.weight", self.reshape(self.positions, [-1])))
        return x

    def head(self, x: str) -> str:
        embedding = self.config.embedding
        if self.config.final_norm:
            x = self.norm("final_norm", self.config.final_norm, x)
        if embedding.projected_from:
            x = self.linear("project_out", x)
        x = self.linear("head", x, weight="embed.weight" if self.config.head.tied else "")
        if cap := self.config.head.soft_cap:
            x = self.op("Mul", self.op("Tanh", self.op("Div", x, self.number(cap))), self.number(cap))
        return x

    def layer(self, index: int, x: str) -> str:
        name, layer = f"layers.{index}", self.config.layers[index]
        layer_input = normed = x
        for sublayer in layer.sublayers:
            op, norm_name = sublayer.op, f"{name}.{sublayer.norm_name}"
            if sublayer.before:
                normed = self.norm(norm_name, sublayer.before, layer_input if layer.parallel else x)
            elif not layer.parallel:
                normed = x
            if isinstance(op, Attention):
                result = self.attention(index, op, normed)
            elif isinstance(op, Experts):
                result = self.mixture(f"{name}.mlp", op, normed)
            else:
                result = self.mlp(f"{name}.mlp", layer.mlp, normed)
            if sublayer.after:
                result = self.norm(f"{name}.{sublayer.out_norm_name}", sublayer.after, result)
            x = self.op("Add", x, result)
            if sublayer.on_sum:
                x = self.norm(norm_name, sublayer.on_sum, x)
        return x

    def attention(self, index: int, attention: Attention, x: str) -> str:
        name, heads, kv_heads, size = f"layers.{index}.attn", attention.heads, attention.kv_heads, attention.head_dim
        past, present = ([f"{when}.{index}.key", f"{when}.{index}.value"] for when in ("past_key_values", "present"))
        self.graph.inputs += [Value(each, self.dtype, [BATCH, kv_heads, PAST, size]) for each in past]
        self.graph.outputs += [Value(each, self.dtype, [BATCH, kv_heads, TOTAL, size]) for each in present]
        mixed, *_ = self.graph.multi_op(
            "Attention",
            *(self.heads(name, part, attention, x) for part in "qkv"),
            self.masks[attention.window],
            *past,
            names=[name, *present],
            q_num_heads=heads,
            kv_num_heads=kv_heads,
            scale=float(attention.score_scale),
            softcap=attention.soft_cap and float(attention.soft_cap),
        )
        return self.linear(f"{name}.o", self.reshape(mixed, [-1, heads * size]))

    def heads(self, name: str, part: str, attention: Attention, x: str) -> str:
        """The queries, keys or values, as [batch, sequence, heads * size]."""
        count = attention.heads if part == "q" else attention.kv_heads
        x = self.linear(f"{name}.{part}", x)
        if attention.qkv_clip:
            x = self.op("Clip", x, self.number(-attention.qkv_clip), self.number(attention.qkv_clip))
        if attention.qk_norm and part != "v":
            x = self.norm(f"{name}.{part}_norm", attention.qk_norm, self.reshape(x, [-1, attention.head_dim]))
        x = self.batched(x, count * attention.head_dim)
        if (rope := attention.rope) and part != "v":
            x = self.op("RotaryEmbedding", x, *self.ropes[rope], num_heads=count, rotary_embedding_dim=rope.dims)
        return x

    def mlp(self, name: str, mlp: Mlp, x: str) -> str:
        inner = self.activate(mlp.activation, self.linear(f"{name}.{'gate' if mlp.gated else 'up'}", x))
        if mlp.gated:
            inner = self.op("Mul", inner, self.linear(f"{name}.up", x))
        return self.linear(f"{name}.down", inner)

    def mixture(self, name: str, experts: Experts, x: str) -> str:
        """Sort the (token, expert) pairs by expert, so that each expert multiplies only the rows that chose it."""
        op, constant = self.op, self.constant
        shares, chosen = self.route(name, experts, x)
        chosen = self.reshape(chosen, [-1])
        order = self.argsort(chosen)
        indices = op("Range", constant(0), constant(experts.count), constant(1))
        votes = op("Cast", op("Equal", op("Unsqueeze", chosen, constant([1])), indices), to=I64)
        rows = op("Gather", x, op("Div", order, constant(experts.active)))
        counts = op("ReduceSum", votes, constant([0]), keepdims=0)
        batches = self.graph.multi_op("Split", rows, counts, names=[""] * experts.count)
        results = [self.mlp(f"{name}.experts.{index}", experts.expert, batch) for index, batch in enumerate(batches)]
        by_token = op("Gather", op("Concat", *results, axis=0), self.argsort(order))
        by_token = self.reshape(by_token, [-1, experts.active, self.config.hidden_size])
        return op("ReduceSum", op("Mul", by_token, op("Unsqueeze", shares, constant([2]))), constant([1]), keepdims=0)

    def route(self, name: str, experts: Experts, x: str) -> tuple[str, str]:
        """The weights and indices of each token's experts. The softmax is in fp32, where ties are rare."""
        scores = self.op("Softmax", self.op("Cast", self.linear(f"{name}.router", x), to=F32))
        shares, chosen = self.graph.multi_op("TopK", scores, self.constant([experts.active]), names=["", ""])
        if experts.router.renormalize:
            shares = self.op("Div", shares, self.op("ReduceSum", shares, self.constant([1])))
        return self.op("Cast", shares, to=self.dtype), chosen

    def activate(self, kind: Activation, x: str) -> str:
        match kind:
            case "silu":
                return self.op("Mul", x, self.op("Sigmoid", x))
            case "quick-gelu":
                return self.op("Mul", x, self.op("Sigmoid", self.op("Mul", x, self.number(1.702))))
            case "gelu-erf" | "gelu-tanh":
                return self.op("Gelu", x, approximate="tanh" if kind == "gelu-tanh" else "none")
            case "relu" | "relu2":
                x = self.op("Relu", x)
                return self.op("Mul", x, x) if kind == "relu2" else x

    def norm(self, name: str, norm: Norm, x: str) -> str:
        gain = self.op("Add", f"{name}.weight", self.number(1)) if norm.offset else f"{name}.weight"
        kind = "RMSNormalization" if norm.kind == "rms" else "LayerNormalization"
        return self.op(kind, x, gain, *self.bias(name), name=name, epsilon=float(norm.eps))

    def linear(self, name: str, x: str, weight: str = "") -> str:
        return self.op("Gemm", x, weight or f"{name}.weight", *self.bias(name), name=name, transB=1)

    def bias(self, name: str) -> list[str]:
        return [f"{name}.bias"] if f"{name}.bias" in self.graph.weights else []

    def batched(self, x: str, width: int) -> str:
        """Shape inference cannot see through this reshape, and Attention fails to load without the width."""
        x = self.op("Reshape", x, self.op("Concat", self.batch_shape, self.constant([width]), axis=0))
        self.graph.declared.append(Value(x, self.dtype, [BATCH, NEW, width]))
        return x

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", x, self.constant(shape))

    def argsort(self, vector: str) -> str:
        return self.graph.multi_op("TopK", vector, self.op("Shape", vector), names=["", ""], largest=0)[1]

    def number(self, value: float) -> str:
        return self.constant(value, self.dtype)

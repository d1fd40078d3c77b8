"""The tensors of each rank.

Every function here gives one tensor per tp rank, all cut from the same tensor, so that the ranks of a stage share each
read of the source. One rule cuts a matrix, its bias and its scales.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.layer import Layer
from ...tensors.compose import concat, pad, split, zeros
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor
from .choices import Choices
from .experts import expert_shards
from .quantized_linears import QuantizedLinears, Shards

Linear = dict[str, Shards]
"""A linear layer's weight, bias and scales, by the last part of their names."""


class Sharder:
    def __init__(self, model: DecoderModel, choices: Choices) -> None:
        """`model` is one that the chosen class has adapted."""
        self.model, self.choices, self.tensors = model, choices, model.tensors
        if choices.architecture.rotates_neighbours:
            turned = ((spec.name, spec.rotary) for spec in model.config.tensors() if spec.rotary)
            self.tensors = {**model.tensors, **{name: rotary.to_interleaved(model[name]) for name, rotary in turned}}
        self.mapping, self.tp, self.dtype = choices.mapping, choices.mapping.tp, choices.dtype
        self.quantized = QuantizedLinears(model, self.tensors, choices)

    def stage(self, layers: range) -> list[dict[str, Tensor]]:
        """The contents of the rank files of a pipeline stage, which numbers its layers from 0."""
        tensors: dict[str, Shards] = {}
        if layers.start == 0:
            tensors.update(self._embeddings())
            tensors |= _named("transformer.ln_embed", self._copies("embed_norm"))
        for local, index in enumerate(layers):
            parts = self._layer(index, self.model.config.layers[index])
            tensors |= _named(f"transformer.layers.{local}", dict(parts))
        if layers.stop == len(self.model.config.layers):
            tensors |= _named("transformer.ln_f", self._copies("final_norm"))
            head = {name: self._padded_rows(tensor) for name, tensor in self._plain("head").items()}
            tensors |= _named("lm_head", head)
        return [{name: shards[rank] for name, shards in tensors.items()} for rank in range(self.tp)]

    def _embeddings(self) -> Iterator[tuple[str, Shards]]:
        axis = self.mapping.embedding_axis
        for source, name in (("embed", "vocab_embedding"), ("positions", "position_embedding")):
            for table in self._plain(source).values():
                if axis is None:
                    yield f"transformer.{name}.weight", [table] * self.tp
                else:
                    yield f"transformer.{name}.weight", split(table, self.tp, 1) if axis else self._padded_rows(table)

    def _layer(self, index: int, layer: Layer) -> Iterator[tuple[str, Shards]]:
        source = f"layers.{index}"
        yield from _named("input_layernorm", self._copies(f"{source}.attn_norm")).items()
        yield from self._qk_norms(f"{source}.attn", layer.attention)
        for norm, name in self.choices.architecture.later_norms.items():
            yield from _named(name, self._copies(f"{source}.{norm}")).items()
        linears = {"attention.qkv": self._qkv(f"{source}.attn", layer.attention)}
        linears["attention.dense"] = self._columns(f"{source}.attn.o")
        if layer.experts:
            yield "mlp.router.weight", [self.tensors[f"{source}.mlp.router.weight"].astype(F32)] * self.tp
            yield from _named("mlp.shared_expert_gate", self._copies(f"{source}.mlp.shared_gate")).items()
            linears |= self._experts(f"{source}.mlp", layer.experts)
        else:
            linears |= self._mlp(f"{source}.mlp", "mlp", layer.mlp.gated, self.choices.architecture.fuses_gate)
        for name, linear in linears.items():
            yield from _named(name, self.quantized.completed(index, name, linear)).items()
        if self.choices.quantization.kv_cache:
            yield "attention.kv_cache_scaling_factor", [self.quantized.kv_scale(index)] * self.tp

    def _qk_norms(self, source: str, attention: Attention) -> Iterator[tuple[str, Shards]]:
        """A gain for each head is stored as [heads, channels], and cut like the heads."""
        size = attention.head_dim
        for which, heads in (("q", attention.heads), ("k", attention.kv_heads)):
            for kind, tensor in self._plain(f"{source}.{which}_norm").items():
                is_shared = attention.qk_norm_span == "head"
                shards = [tensor] * self.tp if is_shared else self._by_heads(tensor.reshape(heads, size), heads)
                yield f"attention.{which}_layernorm.{kind}", shards

    def _qkv(self, source: str, attention: Attention) -> Linear:
        """Three blocks. But with q and k norms and as many kv heads as heads, the graph reads them head by head."""
        parts = [
            {name: self._by_heads(tensor, heads) for name, tensor in self._linear(f"{source}.{which}").items()}
            for which, heads in (("q", attention.heads), ("k", attention.kv_heads), ("v", attention.kv_heads))
        ]
        takes_turns = attention.qk_norm and attention.heads == attention.kv_heads
        return _fused(*parts, turns=attention.heads // self.tp if takes_turns else 1)

    def _by_heads(self, tensor: Tensor, heads: int) -> Shards:
        """With fewer heads than ranks, neighbouring ranks hold copies of one head."""
        parts = split(tensor, min(self.tp, heads))
        return [parts[rank * len(parts) // self.tp] for rank in range(self.tp)]

    def _mlp(self, source: str, name: str, gated: bool, fused: bool) -> dict[str, Linear]:
        """The activation acts on `fc`, or on its second half: so TensorRT-LLM's `gate` is everyone else's `up`."""
        up, down = self._rows(f"{source}.up"), self._columns(f"{source}.down")
        if not gated:
            return {f"{name}.fc": up, f"{name}.proj": down}
        gate = self._rows(f"{source}.gate")
        if fused:
            return {f"{name}.fc": _fused(up, gate), f"{name}.proj": down}
        return {f"{name}.fc": gate, f"{name}.gate": up, f"{name}.proj": down}

    def _experts(self, source: str, experts: Experts) -> dict[str, Linear]:
        def cut(axis: int, *names: str) -> Linear:
            modules = [f"{source}.experts.{expert}.{name}" for expert in range(experts.count) for name in names]
            if self.quantized.by_rows(f"{modules[0]}.weight"):
                linears = list(map(self._linear, modules))
                stored = {key: [linear[key] for linear in linears] for key in linears[0]}
                return {key: expert_shards(each, experts.count, axis, self.mapping) for key, each in stored.items()}
            # One cast for each rank's stack, where one for each matrix would take seconds in a large mixture.
            stored = {key: [self.tensors[f"{each}.{key}"] for each in modules] for key in self._plain(modules[0])}
            stacks = {key: expert_shards(each, experts.count, axis, self.mapping) for key, each in stored.items()}
            return {key: [share.astype(self.dtype) for share in shares] for key, shares in stacks.items()}

        shared = self._mlp(f"{source}.shared", "mlp.shared_expert", gated=True, fused=True) if experts.shared else {}
        return {"mlp.fc": cut(0, "up", "gate"), "mlp.proj": cut(1, "down"), **shared}

    def _rows(self, source: str) -> Linear:
        return {name: split(tensor, self.tp) for name, tensor in self._linear(source).items()}

    def _columns(self, source: str) -> Linear:
        """Vectors belong to the outputs, so they stay whole: the bias is added once, after the ranks are summed."""
        linear: Linear = {
            name: split(tensor, self.tp, axis=1) if len(tensor.shape) == 2 else [tensor] * self.tp
            for name, tensor in self._linear(source).items()
        }
        if "bias" in linear and self.choices.architecture.adds_biases_before_sum:
            bias = linear["bias"][0]
            linear["bias"] = [bias] + [zeros(bias.shape, bias.dtype)] * (self.tp - 1)
        return linear

    def _padded_rows(self, tensor: Tensor) -> Shards:
        return split(pad(tensor, tensor.rows + -tensor.rows % self.tp), self.tp)

    def _copies(self, source: str) -> dict[str, Shards]:
        return {name: [tensor] * self.tp for name, tensor in self._plain(source).items()}

    def _linear(self, source: str) -> dict[str, Tensor]:
        return self._plain(source) | self.quantized.by_rows(f"{source}.weight")

    def _plain(self, source: str) -> dict[str, Tensor]:
        """Whichever of its weight and bias the model has."""
        found = {name: self.tensors.get(f"{source}.{name}") for name in ("weight", "bias")}
        return {name: tensor.astype(self.dtype) for name, tensor in found.items() if tensor is not None}


def _fused(*linears: Linear, turns: int = 1) -> Linear:
    """On each rank, the rows of the linears end to end, or taking `turns` with an equal share of each."""

    def joined(parts: Sequence[Tensor]) -> Tensor:
        return concat([share for turn in zip(*(split(part, turns) for part in parts), strict=True) for share in turn])

    return {
        name: [joined(parts) for parts in zip(*(each[name] for each in linears), strict=True)] for name in linears[0]
    }


def _named(prefix: str, tensors: Mapping[str, Shards]) -> dict[str, Shards]:
    return {f"{prefix}.{name}": shards for name, shards in tensors.items()}

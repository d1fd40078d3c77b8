"""The tensors of each rank.

Every function here gives one tensor per tp rank, all cut from the same tensor, so that the ranks of a stage share each
read of the source. One rule cuts a matrix, its bias and its scales.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ...canonical.model import Model
from ...tensors.compose import concat, full, pad, split
from ...tensors.dtypes import F32
from ...tensors.tensor import Tensor
from .choices import Choices
from .experts import expert_shards

Shards = Sequence[Tensor]
Linear = dict[str, Shards]
"""A linear layer's weight, bias and scales, by the last part of their names."""

_NORMS = {
    "attn_norm": "input_layernorm",
    "attn.q_norm": "attention.q_layernorm",
    "attn.k_norm": "attention.k_layernorm",
}
_TWO_NORMS = _NORMS | {"mlp_norm": "post_layernorm"}
_FOUR_NORMS = _NORMS | {
    "attn_out_norm": "post_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}


class Sharder:
    def __init__(self, model: Model, choices: Choices) -> None:
        """`model` is one that the chosen class has adapted."""
        self.model, self.choices = model, choices
        self.mapping, self.tp, self.dtype = choices.mapping, choices.mapping.tp, choices.dtype

    def stage(self, layers: range) -> list[dict[str, Tensor]]:
        """The contents of the rank files of a pipeline stage, which numbers its layers from 0."""
        tensors: dict[str, Shards] = {}
        if layers.start == 0:
            tensors.update(self._embeddings())
        for local, index in enumerate(layers):
            tensors |= _named(f"transformer.layers.{local}", dict(self._layer(f"layers.{index}")))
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

    def _layer(self, layer: str) -> Iterator[tuple[str, Shards]]:
        config, quantization = self.model.config, self.choices.quantization
        for source, name in (_FOUR_NORMS if config.wiring.output_norms else _TWO_NORMS).items():
            yield from _named(name, self._copies(f"{layer}.{source}")).items()
        linears = {"attention.qkv": self._qkv(layer), "attention.dense": self._columns(f"{layer}.attn.o")}
        if experts := config.layers[0].experts:
            yield "mlp.router.weight", [self.model[f"{layer}.mlp.router.weight"].astype(F32)] * self.tp
            linears |= self._experts(layer, experts.count)
        else:
            linears |= self._mlp(f"{layer}.mlp")
        for name, linear in linears.items():
            yield from _named(name, linear).items()
            for key, ones in quantization.input_scales(linear["weight"][0], self.dtype).items():
                yield f"{name}.{key}", [ones] * self.tp
        if quantization.kv_cache:
            yield "attention.kv_cache_scaling_factor", [full((1,), 1, F32)] * self.tp

    def _qkv(self, layer: str) -> Linear:
        return _fused(self._rows(f"{layer}.attn.q"), self._kv(f"{layer}.attn.k"), self._kv(f"{layer}.attn.v"))

    def _kv(self, source: str) -> Linear:
        """With fewer kv heads than ranks, neighbouring ranks hold copies of one head."""
        parts = min(self.tp, self.model.config.layers[0].attention.kv_heads)
        heads = {name: split(tensor, parts) for name, tensor in self._linear(source).items()}
        return {name: [shards[rank * parts // self.tp] for rank in range(self.tp)] for name, shards in heads.items()}

    def _mlp(self, source: str) -> dict[str, Linear]:
        """The activation acts on `fc`, or on its second half: so TensorRT-LLM's `gate` is everyone else's `up`."""
        up, down = self._rows(f"{source}.up"), self._columns(f"{source}.down")
        if not self.model.config.layers[0].mlp.gated:
            return {"mlp.fc": up, "mlp.proj": down}
        gate = self._rows(f"{source}.gate")
        if self.choices.architecture.fuses_gate:
            return {"mlp.fc": _fused(up, gate), "mlp.proj": down}
        return {"mlp.fc": gate, "mlp.gate": up, "mlp.proj": down}

    def _experts(self, layer: str, count: int) -> dict[str, Linear]:
        def cut(axis: int, *names: str) -> Linear:
            experts = [
                [self._plain(f"{layer}.mlp.experts.{e}.{name}")["weight"] for name in names] for e in range(count)
            ]
            return {"weight": expert_shards(experts, axis, self.mapping)}

        return {"mlp.fc": cut(0, "up", "gate"), "mlp.proj": cut(1, "down")}

    def _rows(self, source: str) -> Linear:
        return {name: split(tensor, self.tp) for name, tensor in self._linear(source).items()}

    def _columns(self, source: str) -> Linear:
        """Vectors belong to the outputs, so they stay whole: the bias is added once, after the ranks are summed."""
        return {
            name: split(tensor, self.tp, axis=1) if len(tensor.shape) == 2 else [tensor] * self.tp
            for name, tensor in self._linear(source).items()
        }

    def _padded_rows(self, tensor: Tensor) -> Shards:
        return split(pad(tensor, tensor.rows + -tensor.rows % self.tp), self.tp)

    def _copies(self, source: str) -> dict[str, Shards]:
        return {name: [tensor] * self.tp for name, tensor in self._plain(source).items()}

    def _linear(self, source: str) -> dict[str, Tensor]:
        return self._plain(source) | self.choices.quantization.store(self.model[f"{source}.weight"], self.dtype)

    def _plain(self, source: str) -> dict[str, Tensor]:
        """Whichever of its weight and bias the model has."""
        found = {name: self.model.tensors.get(f"{source}.{name}") for name in ("weight", "bias")}
        return {name: tensor.astype(self.dtype) for name, tensor in found.items() if tensor is not None}


def _fused(*linears: Linear) -> Linear:
    return {
        name: [concat(parts) for parts in zip(*(each[name] for each in linears), strict=True)] for name in linears[0]
    }


def _named(prefix: str, tensors: Mapping[str, Shards]) -> dict[str, Shards]:
    return {f"{prefix}.{name}": shards for name, shards in tensors.items()}

"""Joins the ranks' shares into whole tensors, and notes which of them must be copies or padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...canonical.model import Check
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.layer import Layer
from ...canonical.parts.mlp import Mlp
from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...storage.location import Location
from ...tensors.compose import concat, split
from ...tensors.tensor import Tensor
from ..common.checks import AGAIN, Same, Zero
from .config import Checkpoint
from .rank import Rank

Named = Iterator[tuple[str, Tensor]]
Stage = Sequence[Rank]


class Assembly:
    def __init__(self, folder: Location, checkpoint: Checkpoint) -> None:
        self.checks: list[Check] = []
        self._checkpoint, self._config, self._split = checkpoint, checkpoint.config, checkpoint.split
        self._hidden, tp = checkpoint.config.hidden_size, checkpoint.split.tp
        self.ranks = [Rank(folder / f"rank{rank}.safetensors", checkpoint) for rank in range(tp * self._split.pp)]
        self._stages = [self.ranks[first : first + tp] for first in range(0, len(self.ranks), tp)]

    def tensors(self) -> dict[str, Tensor]:
        tensors = dict(self._embeddings(self._stages[0]))
        layers = iter(enumerate(self._config.layers))
        each, longer = divmod(len(self._config.layers), len(self._stages))
        for number, stage in enumerate(self._stages):
            for local in range(each + (number < longer)):
                index, layer = next(layers)
                parts = self._layer(stage, f"transformer.layers.{local}", layer)
                tensors.update((f"layers.{index}.{name}", tensor) for name, tensor in parts)
        tensors.update(self._head(self._stages[-1], tensors["embed.weight"]))
        for rank in self.ranks:
            rank.inventory.finish()
        return tensors

    def _embeddings(self, stage: Stage) -> Named:
        yield "embed.weight", self._table(stage, "transformer.vocab_embedding.weight", self._config.vocab_size)
        if self._config.embedding.learned_positions:
            yield "positions.weight", self._table(stage, "transformer.position_embedding.weight", self._config.context)

    def _table(self, stage: Stage, name: str, rows: int) -> Tensor:
        if self._split.embedding_axis == 0:
            return self._padded_rows(stage, name, rows, self._hidden)
        if self._split.embedding_axis == 1:
            return concat([rank.plain(name, rows, self._hidden // len(stage)) for rank in stage], axis=1)
        return self._copied(stage, name, rows, self._hidden)

    def _head(self, stage: Stage, embedding: Tensor) -> Named:
        rows = self._config.vocab_size
        if self._config.final_norm:
            yield from self._norm(stage, "final_norm", "transformer.ln_f", self._hidden)
        # Without a head the loader shares the embedding if the shapes agree. Otherwise it makes up random values.
        can_share = self._split.pp == 1 and (self._split.tp == 1 or self._split.embedding_axis == 0)
        if can_share and not any(rank.inventory.peek("lm_head.weight") for rank in stage):
            yield "head.weight", embedding
        else:
            yield "head.weight", self._padded_rows(stage, "lm_head.weight", rows, self._hidden)
        if self._config.head.bias:
            yield "head.bias", self._padded_rows(stage, "lm_head.bias", rows)

    def _layer(self, stage: Stage, stem: str, layer: Layer) -> Named:
        norms = {"attn_norm": "input_layernorm"}
        if self._config.wiring.output_norms:
            norms["attn_out_norm"] = "post_layernorm"
            norms["mlp_norm"] = "pre_feedforward_layernorm"
            norms["mlp_out_norm"] = "post_feedforward_layernorm"
        elif self._config.wiring.placement != "parallel":
            norms["mlp_norm"] = "post_layernorm"
        for name, stored in norms.items():
            yield from self._norm(stage, name, f"{stem}.{stored}", self._hidden)
        yield from self._attention(stage, f"{stem}.attention", layer.attention)
        if layer.experts:
            yield from self._experts(stage, f"{stem}.mlp", layer.experts)
        else:
            yield from self._mlp(stage, f"{stem}.mlp", layer.mlp)

    def _attention(self, stage: Stage, stem: str, attention: Attention) -> Named:
        tp, head = len(stage), attention.head_dim
        queries, keys = attention.heads // tp * head, ceil_div(attention.kv_heads, tp) * head
        repeats = max(1, tp // attention.kv_heads)
        for kind, shares in self._row_shares(stage, f"{stem}.qkv", queries + 2 * keys, attention.qkv_bias):
            q, k, v = zip(*(split(share, [queries, keys, keys]) for share in shares), strict=True)
            yield f"attn.q.{kind}", concat(q)
            for name, parts in (("k", k), ("v", v)):
                heads = [self._one_of(parts[first : first + repeats]) for first in range(0, tp, repeats)]
                yield f"attn.{name}.{kind}", concat(heads)
        yield from self._by_columns(stage, "attn.o", f"{stem}.dense", queries, attention.out_bias)
        if attention.qk_norm:
            yield from self._norm(stage, "attn.q_norm", f"{stem}.q_layernorm", head)
            yield from self._norm(stage, "attn.k_norm", f"{stem}.k_layernorm", head)
        if self._checkpoint.quantization.kv_cache:
            for rank in stage:
                self.checks.append(_PositiveScale(rank.scales(f"{stem}.kv_cache_scaling_factor", 1)))

    def _mlp(self, stage: Stage, stem: str, mlp: Mlp) -> Named:
        width = mlp.width // len(stage)
        if not mlp.gated:
            modules = {"fc": ["up"]}
        elif self._checkpoint.fused_mlp:
            modules = {"fc": ["up", "gate"]}
        else:
            modules = {"fc": ["gate"], "gate": ["up"]}  # The activation goes on fc, whatever the names suggest.
        for module, names in modules.items():
            for kind, shares in self._row_shares(stage, f"{stem}.{module}", len(names) * width, mlp.bias):
                for index, name in enumerate(names):
                    yield f"mlp.{name}.{kind}", concat([split(share, len(names))[index] for share in shares])
        yield from self._by_columns(stage, "mlp.down", f"{stem}.proj", width, mlp.bias)

    def _experts(self, stage: Stage, stem: str, experts: Experts) -> Named:
        mlp = experts.expert
        groups, names = self._split.moe_ep, ["up", "gate"] if mlp.gated else ["up"]
        held, width = experts.count // groups, mlp.width // self._split.moe_tp
        routers = [rank.scales(f"{stem}.router.weight", experts.count, self._hidden) for rank in stage]
        yield "mlp.router.weight", self._one_of(routers)
        inward = [rank.matrix(f"{stem}.fc", held, len(names) * width, self._hidden) for rank in stage]
        outward = [rank.matrix(f"{stem}.proj", held, self._hidden, width) for rank in stage]
        for expert in range(experts.count):
            group, slot = divmod(expert, held)
            for index, name in enumerate(names):
                shares = [split(share[slot], len(names))[index] for share in inward[group::groups]]
                yield f"mlp.experts.{expert}.{name}.weight", concat(shares)
            yield f"mlp.experts.{expert}.down.weight", concat([share[slot] for share in outward[group::groups]], axis=1)

    def _row_shares(self, stage: Stage, module: str, rows: int, bias: bool) -> Iterator[tuple[str, list[Tensor]]]:
        yield "weight", [rank.matrix(module, rows, self._hidden) for rank in stage]
        if bias:
            yield "bias", [rank.plain(f"{module}.bias", rows) for rank in stage]

    def _by_columns(self, stage: Stage, name: str, module: str, columns: int, bias: bool) -> Named:
        """The bias is added once, after the ranks' results are summed, so each rank holds all of it."""
        yield f"{name}.weight", concat([rank.matrix(module, self._hidden, columns) for rank in stage], axis=1)
        if bias:
            yield f"{name}.bias", self._copied(stage, f"{module}.bias", self._hidden)

    def _norm(self, stage: Stage, name: str, module: str, width: int) -> Named:
        for kind in ("weight", "bias") if self._config.wiring.norm.bias else ("weight",):
            yield f"{name}.{kind}", self._copied(stage, f"{module}.{kind}", width)

    def _copied(self, stage: Stage, name: str, *shape: int) -> Tensor:
        return self._one_of([rank.plain(name, *shape) for rank in stage])

    def _one_of(self, copies: Sequence[Tensor]) -> Tensor:
        self.checks += [Same(copies[0], copy) for copy in copies[1:]]
        return copies[0]

    def _padded_rows(self, stage: Stage, name: str, rows: int, *rest: int) -> Tensor:
        height = ceil_div(rows, len(stage))
        shares = [rank.plain(name, height, *rest) for rank in stage]
        used = [max(0, rows - index * height) for index in range(len(shares))]
        self.checks += [Zero(share[end:]) for share, end in zip(shares, used, strict=True) if end < height]
        return concat(shares)[:rows]


@dataclass(frozen=True)
class _PositiveScale:
    scale: Tensor

    def __call__(self) -> tuple[()]:
        if not self.scale.numpy().item() > 0:
            raise InputError(f"{self.scale.label} must be above 0, as the kv cache is divided by it. {AGAIN}")
        return ()

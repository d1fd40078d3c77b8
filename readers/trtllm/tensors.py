"""Joins the ranks' shares into whole tensors, and notes which of them must be copies or padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from ...canonical.model import Check
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.layer import Layer
from ...canonical.parts.mlp import Mlp
from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...runtime_formats.checks import AGAIN, Same, Zero
from ...storage.location import Location
from ...tensors.compose import concat, split
from ...tensors.measured import peak_of
from ...tensors.tensor import Tensor
from .config import Checkpoint
from .rank import Rank

Named = Iterator[tuple[str, Tensor]]
Stage = Sequence[Rank]
_KV_SCALES = (1e-4, 1e3)
"""Beyond these, the largest key or value would be under 0.05, or more than fp16 holds."""


class Assembly:
    def __init__(self, folder: Location, checkpoint: Checkpoint) -> None:
        self.checks: list[Check] = []
        self.kv_scales: list[Tensor] = []
        """For each layer the largest of its ranks', if the cache is quantised."""
        self._checkpoint, self._config, self._split = checkpoint, checkpoint.graph.config, checkpoint.split
        self._hidden, tp = self._config.hidden_size, checkpoint.split.tp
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
        for spec in self._config.tensors() if self._checkpoint.graph.rotates_neighbours else ():
            if spec.rotary:
                tensors[spec.name] = spec.rotary.from_interleaved(tensors[spec.name])
        return tensors

    def _embeddings(self, stage: Stage) -> Named:
        yield "embed.weight", self._table(stage, "transformer.vocab_embedding.weight", self._config.vocab_size)
        if self._config.embedding.learned_positions:
            yield "positions.weight", self._table(stage, "transformer.position_embedding.weight", self._config.context)
        if self._config.embedding.norm:
            yield from self._norm(stage, "embed_norm", "transformer.ln_embed", self._hidden)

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
        if self._config.wiring.placement != "parallel":
            norms["mlp_norm"] = self._checkpoint.graph.mlp_norm
        if self._config.wiring.output_norms:
            norms |= {"attn_out_norm": "post_layernorm", "mlp_out_norm": "post_feedforward_layernorm"}
        for name, stored in norms.items():
            yield from self._norm(stage, name, f"{stem}.{stored}", self._hidden)
        if latent := layer.find(LatentAttention):
            yield from self._latent(stage, f"{stem}.attention", latent)
        else:
            yield from self._attention(stage, f"{stem}.attention", layer.attention)
        if self._checkpoint.quantization.kv_cache:
            scales = [rank.scales(f"{stem}.attention.kv_cache_scaling_factor", 1) for rank in stage]
            self.checks += [partial(_check_kv_scale, scale) for scale in scales]
            self.kv_scales.append(peak_of(scales))
        if layer.experts:
            yield from self._experts(stage, f"{stem}.mlp", layer.experts)
        else:
            yield from self._mlp(stage, "mlp", f"{stem}.mlp", layer.mlp, self._checkpoint.fused_mlp)

    def _attention(self, stage: Stage, stem: str, attention: Attention) -> Named:
        """With q and k norms, a rank that has as many kv heads as heads reads qkv head by head."""
        size = attention.head_dim
        heads, kv_heads = attention.heads // len(stage), ceil_div(attention.kv_heads, len(stage))
        for kind, shares in self._row_shares(stage, f"{stem}.qkv", (heads + 2 * kv_heads) * size, attention.qkv_bias):
            if attention.qk_norm and heads == kv_heads:
                blocks = [[concat(split(share, 3 * heads)[at::3]) for at in range(3)] for share in shares]
            else:
                blocks = [split(share, [heads * size, kv_heads * size, kv_heads * size]) for share in shares]
            q, k, v = zip(*blocks, strict=True)
            yield f"attn.q.{kind}", concat(q)
            yield f"attn.k.{kind}", self._kv_heads(k, attention)
            yield f"attn.v.{kind}", self._kv_heads(v, attention)
        yield from self._by_columns(stage, "attn.o", f"{stem}.dense", heads * size, attention.out_bias)
        if attention.qk_norm and attention.qk_norm_span == "each-head":
            q_gains = [rank.plain(f"{stem}.q_layernorm.weight", heads, size) for rank in stage]
            k_gains = [rank.plain(f"{stem}.k_layernorm.weight", kv_heads, size) for rank in stage]
            yield "attn.q_norm.weight", concat(q_gains).reshape(attention.heads * size)
            yield "attn.k_norm.weight", self._kv_heads(k_gains, attention).reshape(attention.kv_heads * size)
        elif attention.qk_norm:
            yield from self._norm(stage, "attn.q_norm", f"{stem}.q_layernorm", size)
            yield from self._norm(stage, "attn.k_norm", f"{stem}.k_layernorm", size)

    def _kv_heads(self, shares: Sequence[Tensor], attention: Attention) -> Tensor:
        repeats = max(1, len(shares) // attention.kv_heads)
        return concat([self._one_of(shares[first : first + repeats]) for first in range(0, len(shares), repeats)])

    def _latent(self, stage: Stage, stem: str, latent: LatentAttention) -> Named:
        heads, size, rank_of_kv = latent.heads // len(stage), latent.plain_dim, latent.kv_rank
        first_kv_row = latent.q_rank or 0
        down = self._copied(stage, f"{stem}.fused_a.weight", first_kv_row + rank_of_kv + latent.rope.dims, self._hidden)
        yield "attn.kv_down.weight", down[first_kv_row:]
        yield from self._norm(stage, "attn.kv_latent_norm", f"{stem}.kv_a_layernorm", rank_of_kv)
        if latent.q_rank:
            yield "attn.q_down.weight", down[:first_kv_row]
            yield from self._norm(stage, "attn.q_latent_norm", f"{stem}.q_a_layernorm", latent.q_rank)
        q = [rank.plain(f"{stem}.q_b_proj", heads * latent.head_dim, latent.q_rank or self._hidden) for rank in stage]
        yield "attn.q_up.weight" if latent.q_rank else "attn.q.weight", concat(q)
        expanded = []
        for rank in stage:
            parts = split(rank.plain(f"{stem}.kv_b_proj", 2 * heads * size, rank_of_kv), 2 * heads)
            transposed = split(rank.plain(f"{stem}.k_b_proj_trans", heads * rank_of_kv, size), heads)
            for keys, values, again in zip(parts[:heads], parts[heads:], transposed, strict=True):
                expanded += [self._one_of([keys, again.T]), values]
        yield "attn.kv_up.weight", concat(expanded)
        yield from self._by_columns(stage, "attn.o", f"{stem}.dense", heads * size, bias=False)

    def _mlp(self, stage: Stage, name: str, stem: str, mlp: Mlp, fused: bool) -> Named:
        width = mlp.width // len(stage)
        if not mlp.gated:
            modules = {"fc": ["up"]}
        elif fused:
            modules = {"fc": ["up", "gate"]}
        else:
            modules = {"fc": ["gate"], "gate": ["up"]}  # The activation goes on fc, whatever the names suggest.
        for module, parts in modules.items():
            for kind, shares in self._row_shares(stage, f"{stem}.{module}", len(parts) * width, mlp.bias):
                blocks = [concat(shares)] if self._checkpoint.scrambled_mlp else shares
                for index, part in enumerate(parts):
                    yield f"{name}.{part}.{kind}", concat([split(block, len(parts))[index] for block in blocks])
        yield from self._by_columns(stage, f"{name}.down", f"{stem}.proj", width, mlp.bias)

    def _experts(self, stage: Stage, stem: str, experts: Experts) -> Named:
        mlp = experts.expert
        groups, names = self._split.moe_ep, ["up", "gate"] if mlp.gated else ["up"]
        held, width = experts.count // groups, mlp.width // self._split.moe_tp
        routers = [rank.scales(f"{stem}.router.weight", experts.count, self._hidden) for rank in stage]
        yield "mlp.router.weight", self._one_of(routers)
        inward = [rank.experts(f"{stem}.fc", held, len(names) * width, self._hidden) for rank in stage]
        outward = [rank.experts(f"{stem}.proj", held, self._hidden, width) for rank in stage]
        for expert in range(experts.count):
            group, slot = divmod(expert, held)
            for index, name in enumerate(names):
                shares = [split(share[slot], len(names))[index] for share in inward[group::groups]]
                yield f"mlp.experts.{expert}.{name}.weight", concat(shares)
            yield f"mlp.experts.{expert}.down.weight", concat([share[slot] for share in outward[group::groups]], axis=1)
        if experts.shared:
            yield from self._mlp(stage, "mlp.shared", f"{stem}.shared_expert", experts.shared, fused=True)
        if experts.shared_gate:
            yield "mlp.shared_gate.weight", self._copied(stage, f"{stem}.shared_expert_gate.weight", 1, self._hidden)

    def _row_shares(self, stage: Stage, module: str, rows: int, bias: bool) -> Iterator[tuple[str, list[Tensor]]]:
        yield "weight", [rank.matrix(module, rows, self._hidden) for rank in stage]
        if bias:
            yield "bias", [rank.plain(f"{module}.bias", rows) for rank in stage]

    def _by_columns(self, stage: Stage, name: str, module: str, columns: int, bias: bool) -> Named:
        yield f"{name}.weight", concat([rank.matrix(module, self._hidden, columns) for rank in stage], axis=1)
        if bias:
            yield f"{name}.bias", self._output_bias([rank.plain(f"{module}.bias", self._hidden) for rank in stage])

    def _output_bias(self, shares: Sequence[Tensor]) -> Tensor:
        how = self._checkpoint.graph.output_biases
        if how == "copies":
            return self._one_of(shares)
        if how == "summed":
            fault = "must be zero: the ranks' biases are summed, and the first rank holds all of it. " + AGAIN
            self.checks += [Zero(share, fault) for share in shares[1:]]
        return shares[0]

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


def _check_kv_scale(scale: Tensor) -> tuple[()]:
    """The cache holds keys and values divided by the scale, up to 448 in fp8 and 127 in int8."""
    low, high = _KV_SCALES
    if not low <= (value := scale.numpy().item()) <= high:
        raise InputError(
            f"{scale.label} is {value:g}, which would clip or flush the whole kv cache. "
            f"It must be above 0, and from {low:g} to {high:g}. {AGAIN}"
        )
    return ()

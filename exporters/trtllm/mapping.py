"""How a model is shared out among ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.experts import Experts


@dataclass(frozen=True)
class Mapping:
    tp: int
    pp: int = 1
    moe_ep: int = 1
    """Groups of experts. Each expert is cut into tp / moe_ep slices."""
    embedding_axis: int | None = None

    @property
    def moe_tp(self) -> int:
        """The slices of an MLP, which are tp where there are no experts."""
        return self.tp // self.moe_ep

    def stages(self, layers: int) -> list[range]:
        """The layers of each pipeline stage. The first stages take the remainder, one each."""
        size, extra = divmod(layers, self.pp)
        bounds = [stage * size + min(stage, extra) for stage in range(self.pp + 1)]
        return [range(*pair) for pair in itertools.pairwise(bounds)]

    def faults(self, config: Config) -> Iterator[str]:
        """Why the tp ranks cannot share this model evenly. TensorRT-LLM checks only the first of these."""
        attention, experts = config.first(Attention), config.find(Experts)
        heads, kv_heads = attention.heads, attention.kv_heads
        if heads % self.tp:
            yield f"--tp {self.tp} does not divide the {heads} attention heads"
        if kv_heads % self.tp and self.tp % kv_heads:
            yield f"--tp {self.tp} is neither a divisor nor a multiple of the {kv_heads} kv heads"
        if experts and experts.count % self.moe_ep:
            yield f"--moe-ep {self.moe_ep} does not divide the {experts.count} experts"
        if experts and experts.expert.width % self.moe_tp:
            yield f"--moe-tp {self.moe_tp} does not divide the MLP width of {experts.expert.width}"
        if experts and experts.shared and experts.shared.width % self.tp:
            yield f"--tp {self.tp} does not divide the shared expert's width of {experts.shared.width}"
        if not config.layers[0].experts and config.layers[0].mlp.width % self.tp:
            yield f"--tp {self.tp} does not divide the MLP width of {config.layers[0].mlp.width}"
        if self.embedding_axis == 1 and config.hidden_size % self.tp:
            yield f"--tp {self.tp} does not divide the hidden size of {config.hidden_size}, as a split embedding needs"


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]

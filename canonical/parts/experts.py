"""A mixture of experts (MoE), and the router that picks among them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .base import Feature, Op, Part, not_positive
from .mlp import Mlp
from .tensor_spec import TensorSpec, tensor


@dataclass(frozen=True)
class Router(Part):
    """Scores every expert. The best are picked, and their scores weigh their results."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether the weights of those picked are rescaled to sum to 1."""
    selection_bias: bool = False
    """Added to the scores for picking, but not for weighing."""
    groups: int = 1
    active_groups: int = 1
    """Experts come only from this many groups: those whose two best scores have the largest sum."""
    scale: float = 1.0
    """Multiplies the weights, last."""

    NEEDS_FEATURE = False
    FREE_FIELDS = ("active_groups",)
    FEATURES = (
        Feature("unnormalized-experts", "expert weights that do not sum to 1", "renormalize"),
        Feature("sigmoid-routing", "sigmoid scores for experts", "score", "sigmoid"),
        Feature("selection-bias", "a bias on the choice of experts", "selection_bias"),
        Feature("grouped-routing", "experts that are picked by group", "groups"),
        Feature("routing-scale", "a scale on the experts' weights", "scale"),
    )

    def faults(self) -> Iterator[str]:
        yield from not_positive(routing_scale=self.scale)
        if not 0 < self.active_groups <= self.groups:
            yield f"{self.active_groups} of {self.groups} groups of experts are active"


@dataclass(frozen=True)
class Experts(Op):
    expert: Mlp
    """The form of each."""
    count: int
    active: int
    """How many each token is sent to."""
    router: Router = Router()
    shared: Mlp | None = None
    """An expert that every token goes through. Its result is added with a weight of 1."""

    NAME = "mlp"
    GROUP = "experts"
    MIXES_TOKENS = False
    FREE_FIELDS = ("router",)
    FEATURES = (Feature("experts", "a mixture of experts"), Feature("shared-experts", "shared experts", "shared"))

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        # A selection bias tips choices by less than a step of bf16, so such routers run in fp32.
        delicate = self.router.selection_bias
        yield tensor(f"{name}.router", "weight", (self.count, hidden_size), "router", keeps_precision=delicate)
        if self.router.selection_bias:
            yield tensor(f"{name}.selection", "bias", (self.count,), "router", keeps_precision=True)

        stem = f"{name}.experts"
        of_each = list(self.expert.tensors(stem, hidden_size))
        for index in range(self.count):
            for spec in of_each:
                yield spec._replace(name=f"{stem}.{index}{spec.name.removeprefix(stem)}", expert=index)
        if self.shared:
            yield from self.shared.tensors(f"{name}.shared", hidden_size)

    def faults(self) -> Iterator[str]:
        groups = self.router.groups
        if not 0 < self.active <= self.count:
            yield f"{self.active} of {self.count} experts are active"
        if groups > 1 and (self.count % groups or self.count < 2 * groups):
            yield f"{self.count} experts do not make {groups} equal groups of two or more"
        elif groups > 1 and self.active > self.router.active_groups * self.count // groups:
            yield f"{self.router.active_groups} groups hold fewer than the {self.active} active experts"

"""A mixture of experts (MoE), and the router that picks among them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .base import Feature, Op, Part
from .mlp import Mlp
from .norm import Norm
from .tensor_spec import TensorSpec, tensor, weight_and_bias


@dataclass(frozen=True)
class Router(Part):
    """Scores every expert. The best are picked, and their scores weigh their results."""

    score: Literal["softmax", "sigmoid", "sqrt-softplus", "sparse-mixer"] = "softmax"
    """Picking the best logits and then taking their softmax is "softmax" with `renormalize`.

    The sparse mixer picks one expert after the other. With m the best logit that is left, its weight is its share in a
    softmax over those logits s that are left and have (m - s) / max(abs(s), m) <= 2 * mixer_epsilon.
    """
    renormalize: bool = True
    """Whether the weights of those picked are rescaled to sum to 1."""
    selection_bias: bool = False
    """Added to the scores for picking, but not for weighing."""
    groups: int = 1
    active_groups: int = 1
    """Experts come only from this many groups: those with the best `group_score`."""
    scale: float = 1.0
    """Multiplies the weights, last."""
    group_score: Literal["best-two", "best"] = "best-two"
    """The sum of a group's two best scores, or its best alone."""
    mixer_epsilon: float = 0.01
    bias: bool = False
    """On the logits."""
    norm: Norm | None = None
    """With it, the logits are those of norm(x) / sqrt(hidden_size)."""
    expert_scales: bool = False
    """Whether each expert has a learned factor on its weight, after renormalising."""
    weighs_inputs: bool = False
    """Whether a weight multiplies what goes into an expert, instead of what comes out."""
    table_rows: int | None = None
    """With it, the scores only weigh: a table with so many rows, one for each token id, names the token's experts."""

    NEEDS_FEATURE = False
    FREE_FIELDS = ("active_groups", "mixer_epsilon")
    POSITIVE = ("scale",)
    FEATURES = (
        Feature("unnormalized-experts", "expert weights that do not sum to 1", "renormalize"),
        Feature("sigmoid-routing", "sigmoid scores for experts", "score", "sigmoid"),
        Feature("selection-bias", "a bias on the choice of experts", "selection_bias"),
        Feature("grouped-routing", "experts that are picked by group", "groups"),
        Feature("routing-scale", "a scale on the experts' weights", "scale"),
        Feature("sparse-mixer", "the sparse mixer as router", "score", "sparse-mixer"),
        Feature("groups-by-best-expert", "groups that are picked by their best expert", "group_score", "best"),
        Feature("router-bias", "a bias on the router", "bias"),
        Feature("router-norm", "a norm before the router", "norm"),
        Feature("expert-scales", "a learned scale for each expert", "expert_scales"),
        Feature("weighted-expert-inputs", "weights on the experts' inputs", "weighs_inputs"),
        Feature("sqrt-softplus-routing", "the root of softplus as the experts' scores", "score", "sqrt-softplus"),
        Feature("routing-by-token", "experts that are picked by the token's id", "table_rows"),
    )

    def tensors(self, name: str, hidden_size: int, experts: int, active: int) -> Iterator[TensorSpec]:
        if self.norm:
            yield from self.norm.tensors(f"{name}.router_norm", hidden_size)
        # A selection bias tips choices by less than a step of bf16, so such routers run in fp32.
        shape = (experts, hidden_size)
        yield from weight_and_bias(f"{name}.router", shape, self.bias, "router", keeps_precision=self.selection_bias)
        if self.selection_bias:
            yield tensor(f"{name}.selection", "bias", (experts,), "router", keeps_precision=True)
        if self.expert_scales:
            yield tensor(f"{name}.expert_scales", "weight", (experts,), "router")
        if self.table_rows:
            yield tensor(f"{name}.choices", "weight", (self.table_rows, active), "choices", keeps_precision=True)

    def faults(self) -> Iterator[str]:
        if not 0 < self.active_groups <= self.groups:
            yield f"{self.active_groups} of {self.groups} groups of experts are active"
        if self.score == "sparse-mixer" and (self.selection_bias or self.groups > 1 or self.mixer_epsilon < 0):
            yield "the sparse mixer has a selection bias, groups or a negative epsilon"


@dataclass(frozen=True)
class Experts(Op):
    expert: Mlp
    """The form of each."""
    count: int
    active: int
    """How many each token is sent to."""
    router: Router = Router()
    shared: Mlp | None = None
    """An expert that every token goes through. Its result is added."""
    shared_gate: bool = False
    """Whether sigmoid(shared_gate(x)), one number for each token, multiplies that result."""
    branch_norm: Norm | None = None
    """Four norms: before and after the shared expert, and before and after the routed ones. The router reads x."""
    latent: int | None = None
    """The routed experts work on vectors of this length: one projection leads to it, and one back from their sum."""
    latent_bias: bool = False
    averages: bool = False
    """Whether the result is the mean of the shared expert's and the routed ones', instead of their sum."""

    NAME = "mlp"
    GROUP = "experts"
    MIXES_TOKENS = False
    FREE_FIELDS = ("router",)
    POSITIVE = ("latent",)
    FEATURES = (
        Feature("experts", "a mixture of experts"),
        Feature("shared-experts", "shared experts", "shared"),
        Feature("shared-expert-gate", "a gate on the shared expert", "shared_gate"),
        Feature("averaged-shared-experts", "the mean of the shared and the routed experts", "averages"),
        Feature("expert-branch-norms", "norms around the shared and the routed experts", "branch_norm"),
        Feature("latent-experts", "experts that work on a narrower vector", "latent"),
        Feature("latent-experts-bias", "biases on the way to and from narrower experts", "latent_bias"),
    )

    @property
    def takes_input_norm(self) -> bool:
        return self.branch_norm is None

    def tensors(self, name: str, hidden_size: int) -> Iterator[TensorSpec]:
        yield from self.router.tensors(name, hidden_size, self.count, self.active)
        if self.latent:
            yield from weight_and_bias(f"{name}.to_latent", (self.latent, hidden_size), self.latent_bias, "linear")
            shape = (hidden_size, self.latent)
            yield from weight_and_bias(f"{name}.from_latent", shape, self.latent_bias, "linear", is_output=True)
        stem = f"{name}.experts"
        of_each = list(self.expert.tensors(stem, self.latent or hidden_size))
        if self.latent:
            of_each = [spec._replace(is_output=False) for spec in of_each]
        for index in range(self.count):
            for spec in of_each:
                yield spec._replace(name=f"{stem}.{index}{spec.name.removeprefix(stem)}", expert=index)
        if self.shared:
            yield from self.shared.tensors(f"{name}.shared", hidden_size)
        if self.shared_gate:
            yield tensor(f"{name}.shared_gate", "weight", (1, hidden_size), "router")
        if self.branch_norm:
            for module in ("shared_norm", "shared_out_norm", "routed_norm", "routed_out_norm"):
                yield from self.branch_norm.tensors(f"{name}.{module}", hidden_size)

    def faults(self) -> Iterator[str]:
        groups = self.router.groups
        if not 0 < self.active <= self.count:
            yield f"{self.active} of {self.count} experts are active"
        if not self.shared and (self.shared_gate or self.branch_norm):
            yield "there is a gate or a norm for a shared expert, but no shared expert"
        if groups > 1 and (self.count % groups or self.count < 2 * groups):
            yield f"{self.count} experts do not make {groups} equal groups of two or more"
        elif groups > 1 and self.active > self.router.active_groups * self.count // groups:
            yield f"{self.router.active_groups} groups hold fewer than the {self.active} active experts"

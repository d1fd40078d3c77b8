"""`plan`: weigh each route against the GPUs' memory, and recommend one."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...canonical.model import ByNameModel, Model
from ...common.arithmetic import ceil_div
from ...common.errors import InputError
from ...exporters.server_options import BATCH_TOKENS
from ...exporters.trtllm.mapping import Mapping as RankMapping
from ..loading import as_model
from .cache import LayerCache, layer_caches, size_of
from .commands import commands_for
from .gpus import Gpus, parse_gpus
from .report import Deployment, DeploymentPlan
from .routes import TARGETS, Route, Routes
from .sizes import RUNTIME_BYTES, Sizes

_MOST_GPUS_TRIED = 128
_CACHE_PERCENT = 90
"""What trtllm-serve gives the cache of the memory that the weights and the runtime leave free."""


def plan(
    source: Any,
    gpus: str,
    *,
    context: int | None = None,
    batch: int = 8,
    tokenizer: Any = None,
    lora: Any = None,
    overrides: Mapping[str, Any] | None = None,
    config: Any = None,
) -> DeploymentPlan:
    """List the ways to serve a model with TensorRT-LLM on some GPUs, and recommend one. No weights are read.

    Args:
        source: A model from `load`, or anything that `load` takes, with its other arguments.
        gpus: Such as "2xL40S", or for any other card its memory and generation: "2x48GB-ada".
        context: The tokens of a prompt and its reply. Default: the model's, up to 8192.
        batch: How many such sequences must fit at once.
    """
    cards, model = parse_gpus(gpus), as_model(source, tokenizer, lora, overrides, config, stream=True)
    planner = _Planner(model, context, batch)
    deployments = planner.deployments(cards)
    recommended = next((each for each in deployments if each.fits), None)
    advice = [
        *planner.missing_routes(deployments),
        *(() if recommended else planner.least_that_fits(cards, deployments)),
    ]
    if deployments and planner.routes.about_calibration:
        advice.append(planner.routes.about_calibration)
    return DeploymentPlan(
        model.origin.source,
        str(cards),
        cards.memory,
        planner.context,
        batch,
        tuple(deployments),
        recommended,
        tuple(advice),
        model.warnings,
    )


class _Planner:
    def __init__(self, model: Model, context: int | None, batch: int) -> None:
        self.model, self.sizes, self.batch = model, Sizes.of(model), batch
        self.context = min(self.sizes.context, BATCH_TOKENS) if context is None else context
        if not 1 <= self.context <= self.sizes.context:
            raise InputError(f"--context must be from 1 to the model's {self.sizes.context:,}, not {context}.")
        if batch < 1:
            raise InputError(f"--batch must be 1 or more, not {batch}.")
        self.routes = Routes(model, self.sizes)

    def deployments(self, gpus: Gpus) -> list[Deployment]:
        return [self._weighed(route, gpus) for route in sorted(self.routes.on(gpus), key=_preference)]

    def missing_routes(self, deployments: list[Deployment]) -> Iterator[str]:
        for name in TARGETS:
            if not any(each.route == name for each in deployments):
                yield f"There is no {name} route. {self.routes.refusals[name]}"
            elif name in self.routes.not_kept:
                yield f"The {name} route does not keep the source's quantisation. {self.routes.not_kept[name]}"

    def least_that_fits(self, gpus: Gpus, deployments: list[Deployment]) -> Iterator[str]:
        if not deployments:
            return
        leanest = min(deployments, key=self._needed)
        yield (
            f"Nothing fits. With {gpus.count} GPUs of this generation, each would need "
            f"{ceil_div(self._needed(leanest), 10**9)} GB, in {leanest.scheme}."
        )
        if tokens := max(each.tokens for each in deployments):
            yield f"These GPUs have room for {tokens:,} tokens: lower --context or --batch to that."
        for count in (1 << power for power in range(gpus.count.bit_length(), _MOST_GPUS_TRIED.bit_length())):
            more = replace(gpus, count=count)
            if fitting := next((each for each in self.deployments(more) if each.fits), None):
                yield f"{more} would do, in {fitting.scheme}."
                return

    def _needed(self, deployment: Deployment) -> int:
        for_cache = ceil_div(self.batch * deployment.cache_bytes_per_sequence * 100, _CACHE_PERCENT)
        return deployment.weight_bytes + deployment.overhead_bytes + for_cache

    def _weighed(self, route: Route, gpus: Gpus) -> Deployment:
        overhead = RUNTIME_BYTES + self.sizes.activation_bytes(max(self.context, BATCH_TOKENS), self.batch, route.tp)
        caches = layer_caches(self.model, route.tp, route.windows)
        stages = [
            (weights, caches[layers.start : layers.stop])
            for weights, layers in zip(
                route.stage_bytes, RankMapping(tp=1, pp=route.pp).stages(len(caches)), strict=True
            )
        ]
        weights, cache = max(stages, key=lambda stage: stage[0] + self.batch * size_of(stage[1], self.context))
        tokens = min(self._tokens(gpus.memory - overhead - each, layers) for each, layers in stages)
        estimates = ["overhead_bytes", "tokens", *([] if route.is_exact else ["weight_bytes"])]
        if isinstance(self.model, ByNameModel):
            estimates += ["cache_bytes_per_token", "cache_bytes_per_sequence"]
        return Deployment(
            route.name,
            route.tp,
            route.pp,
            " and ".join(scheme.name for scheme in route.schemes) or "16 bits",
            route.file_bytes,
            weights,
            overhead,
            sum(layer.per_token for layer in cache),
            size_of(cache, self.context),
            tokens,
            tokens >= self.batch * self.context,
            tuple(estimates),
            route.caveats,
            tuple(commands_for(route, self.model, self.context, self.batch)),
        )

    def _tokens(self, free: int, layers: list[LayerCache]) -> int:
        room = free * _CACHE_PERCENT // 100
        if sequences := max(0, room) // max(1, size_of(layers, self.context)):
            return sequences * self.context
        return bisect.bisect_right(range(1, self.context), room, key=lambda tokens: size_of(layers, tokens))


def _preference(route: Route) -> tuple[object, ...]:
    """The source's own weights first, then more bits, less work for the user, the current backend, lower latency."""
    bits = min((scheme.weights.codes.bits for scheme in route.schemes), default=16)
    is_as_published = route.flags.get("quant") == "keep"
    return not is_as_published, -bits, len(route.caveats), route.needs_data, route.name != "pytorch", route.pp

"""What llama.cpp computes under one architecture's name, and whether that is a given model."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...canonical.config import Config
from ...canonical.features import FEATURES, features_of
from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...canonical.parts.base import Op
from ...canonical.parts.experts import Experts
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.wiring import Wiring
from ...families.naming import Naming
from ...runtime_formats.gguf.writer import Value
from .names import HALVES
from .positions import Positions
from .rules import same_layers
from .sizes import state_sizes
from .statement import Misfit, Rule, Statement, only, require

JUDGED_BY_RULES = frozenset({"mixed-layers", "mixed-norms", "sliding-window", "rope-scaling"})
"""Features that are too broad to list: the details decide."""


@dataclass(frozen=True)
class Architecture:
    """An architecture that has several forms, such as `llama` with and without experts, is declared once for each."""

    name: str
    names: Naming = HALVES
    needs: Set[str] = frozenset()
    """The features that it always computes."""
    takes: Set[str] = frozenset()
    """Those that it computes if the file asks. A model with any other is refused."""
    head: Literal["any", "tied", "own"] = "any"
    positions: Rule = field(default_factory=Positions)
    layers: Rule = same_layers
    """Which kinds of op it has in which layers."""
    rules: Sequence[Rule] = ()
    by_layer: Sequence[str] = ()
    """The fields of attention, besides its window and rope, that rules judge layer by layer; and the MLP's width."""
    common: Callable[[Config], Config] = lambda config: config
    """The model without any more that rules judge layer by layer. The rest must be the same in all layers."""
    projector_keys: Callable[[DecoderModel], dict[str, Value]] = lambda model: {}
    """What the file must say for a projector of the model's tower to fit it."""
    families: Sequence[str] = ()
    """The model types that it is tried first for, besides the one of its name."""

    def differences(self, config: Config) -> list[str]:
        """In features alone."""
        features = features_of(config)
        extra = [name for name in features if name not in {*self.needs, *self.takes, *JUDGED_BY_RULES}]
        return [
            *(f"cannot express {FEATURES[name].description} ({name})" for name in extra),
            *(f"always has {FEATURES[name].description}" for name in sorted(self.needs) if name not in features),
        ]

    def state(self, config: Config) -> Statement:
        """Raises Misfit unless llama.cpp then computes `config`, short of the statement's caveats."""
        if differences := self.differences(config):
            raise Misfit("; ".join(differences))
        require(config.head.tied or self.head != "tied", "has its embedding as its head")
        self._require_alike_layers(self.common(config))
        statement = Statement()
        for rule in (state_sizes, self.layers, self.positions, *self.rules):
            rule(config, statement)
        return statement

    def _require_alike_layers(self, config: Config) -> None:
        """So a feature that the model has anywhere, it has throughout, and one value of a key is right for all."""
        attentions = {self._shared_fields(each) for each in config.find_all(Attention)}
        require(len(attentions) < 2, "has the same attention in all layers")
        own_norms: dict[str, Any] = dict.fromkeys({"qk_norm", "v_norm"}.intersection(self.by_layer))
        norms = set(config.map_attention(lambda each: replace(each, **own_norms)).find_all(Norm))
        require(len(norms) == 1, "has one kind of norm, with one epsilon")
        require(only(map(Wiring.of, set(config.layers)), "places for norms"), "has no such places for norms")
        only((replace(mlp, width=1) for mlp in config.find_all(Mlp)), "kind of MLP")
        if "width" not in self.by_layer:
            only((op.width for layer in config.layers for op in layer.ops if isinstance(op, Mlp)), "MLP width")
        only(config.find_all(Experts), "experts")
        only((op for op in config.find_all(Op) if op.MIXES_TOKENS and not isinstance(op, Attention)), "token mixer")

    def _shared_fields(self, attention: Attention) -> tuple[object, ...]:
        return tuple(
            value for name, value in attention.values().items() if name not in ("window", "rope", *self.by_layer)
        )

"""What a family declares, and how that reads and writes a config.json."""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...canonical.config import Config
from ...canonical.difference import compare
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields
from ..naming import Naming
from ..rules import Rule
from ..rules.draft import Draft

UNMODELLED: Mapping[str, Any] = {
    **dict.fromkeys(("add_cross_attention", "alibi", "is_encoder_decoder", "qk_layernorm", "rope_interleaved"), False),
    **dict.fromkeys(("use_bidirectional_attention", "use_mrope", "use_qk_norm"), False),
    **dict.fromkeys(("attention_multiplier", "clip_qkv", "dim_model_base", "scale_depth"), None),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), None),
    **dict.fromkeys(("embedding_multiplier", "logit_scale", "logits_scaling", "residual_multiplier", "scale_emb"), 1),
    **dict.fromkeys(("is_causal", "layer_norm_elementwise_affine"), True),
    "pruned_heads": {},
}
"""Keys that change the arithmetic, each with the value at which it does not. One that no rule reads must have it."""
_FP32_ROUNDING = 2e-7
"""Other formats' files hold their numbers no more exactly."""


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    """The class with a language-model head."""
    defaults: Mapping[str, Any]
    """What transformers takes for a key that config.json lacks."""
    rules: Sequence[Rule]
    namings: Sequence[Naming]
    """Each that checkpoints are found in. The first is the one written."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """What no key says, by path: see `Draft`."""
    aliases: Sequence[str] = ()
    """Other model types and classes that mean this family."""
    upgrade: Callable[[Fields], Fields] | None = None
    """Turns a config of one of the aliases into the usual form."""
    ships_code: bool = False
    """Whether its makers publish it with code of its own, which computes what the declaration says."""

    def read_config(self, fields: Fields) -> Config:
        fields = self.upgrade(fields) if self.upgrade else fields
        values = ChainMap(dict(fields.values), dict(self.defaults))
        seen = Fields(values, fields.origin, fields.prefix)
        draft = Draft(self.fixed)
        for rule in self.rules:
            rule.read(seen, draft)
        _refuse_unmodelled(seen)
        fields.asked.update(seen.asked)
        return draft.config()

    def write_config(self, config: Config) -> dict[str, Any]:
        """The keys that describe `config`. Raises UnsupportedError unless reading them gives `config` again."""
        values: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        for rule in self.rules:
            values.update(rule.write(config))
        try:
            again = self.read_config(Fields(values, "its config"))
        except InputError as error:
            raise UnsupportedError(f"{self.model_type} cannot express this model: {error}") from None
        found = compare(_in_effect(config), _in_effect(again), _FP32_ROUNDING)
        if differing := dict.fromkeys(each.path.removeprefix("layers.") for each in found):
            raise MismatchError(self.model_type, list(differing))
        return values


class MismatchError(UnsupportedError):
    """A family would turn a model into another one."""

    def __init__(self, model_type: str, paths: Sequence[str]) -> None:
        super().__init__(f"{model_type} cannot express this model's {', '.join(paths)}.")
        self.paths = paths


def _refuse_unmodelled(fields: Fields) -> None:
    for key, neutral in UNMODELLED.items():
        if fields.prefix + key in fields.asked or key not in fields.values:
            continue
        value, harmless = fields.raw(key), json.dumps(neutral)
        if value is not None and value != neutral and str(value).lower() not in (harmless, f"{harmless}.0"):
            raise UnsupportedError(
                f"{fields.origin} sets {fields.prefix}{key} to {json.dumps(value, default=str)}, which changes the "
                "model in a way that weightcast cannot carry over. "
                f"If the model's code ignores that key, add --set {fields.prefix}{key}={harmless}."
            )


def _in_effect(config: Config) -> Config:
    return config.map_attention(lambda attention: attention.in_effect(config.context))

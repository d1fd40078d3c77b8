"""What a family declares, and how that reads and writes a config.json."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...canonical.config import Config
from ...canonical.difference import compare
from ...common.coded import Coded
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields
from ..naming import Naming
from ..rules import Requires, Rule, changed
from ..rules.draft import Draft, checked_path
from ..rules.stated import with_defaults
from .wrapper import Wrapper

UNMODELLED: Mapping[str, Any] = {
    **dict.fromkeys(("add_cross_attention", "alibi", "is_encoder_decoder", "qk_layernorm", "rope_interleaved"), False),
    **dict.fromkeys(("use_bidirectional_attention", "use_mrope", "use_qk_norm"), False),
    **dict.fromkeys(("attention_multiplier", "clip_qkv", "dim_model_base", "scale_depth"), None),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), None),
    **dict.fromkeys(("embedding_multiplier", "logit_scale", "logits_scaling", "residual_multiplier", "scale_emb"), 1),
    **dict.fromkeys(("is_causal", "layer_norm_elementwise_affine"), True),
    **dict.fromkeys(("attention_chunk_size", "no_rope_layer_interval", "no_rope_layers"), None),
    "per_layer_config": {},
    "pruned_heads": {},
}
"""Keys that change the arithmetic, each with the value at which it does not. One that no rule reads must have it."""
_QK_NORM_KEYS = ("use_qk_norm", "qk_layernorm")
HARMLESS = (
    *("architectures", "dtype", "transformers_version", "use_cache", "pretraining_tp", "chunk_size_feed_forward"),
    *("output_hidden_states", "output_router_logits", "return_dict", "id2label", "label2id", "problem_type"),
    *("initializer_range", "router_aux_loss_coef", "attention_dropout", "hidden_dropout"),
    *("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
"""Keys of many families that change no logits. A test requires every other key to be read, or listed by its family."""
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
    harmless: Sequence[str] = ()
    """Keys of transformers' config class that change no logits, beyond those of `HARMLESS`."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of keys, with the usual one of each, as in transformers' `attribute_map`. As there, they win."""
    wrapper: Wrapper | None = None
    """The model with vision or audio whose language model it can be."""
    written_as: Family | None = None
    """A family that computes the same, for one that no class of transformers loads as a text generator."""

    def __post_init__(self) -> None:
        for path in self.fixed:
            checked_path(path)

    def read_config(self, fields: Fields) -> Config:
        return self._read(fields).config()

    def warnings(self, fields: Fields) -> tuple[Coded, ...]:
        """What the user should know about how that config is read."""
        return tuple(dict.fromkeys(self._read(fields).warnings))

    def _read(self, fields: Fields) -> Draft:
        fields = self.wrapper.text_config(fields) if self.wrapper else fields
        respelled = {usual: value for key, usual in self.synonyms.items() if (value := fields.raw(key)) is not None}
        overruled = {fields.prefix + usual for usual, value in respelled.items() if fields.values.get(usual) != value}
        fields = changed(fields, respelled)
        fields = self.upgrade(fields) if self.upgrade else fields
        seen = with_defaults(Fields(fields.values, fields.origin, fields.prefix), self.defaults)
        draft = Draft(self.fixed)
        for rule in self.rules:
            rule.read(seen, draft)
        for rule in _unmodelled_keys(seen, self.fixed):
            rule.read(seen, draft)
        fields.asked.update(seen.asked - overruled)
        return draft

    def write_config(self, config: Config) -> dict[str, Any]:
        """The keys that describe `config`. Raises UnsupportedError unless reading them gives `config` again."""
        if self.written_as:
            return self.written_as.write_config(config)
        values: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        try:
            for rule in self.rules:
                values.update(rule.write(config))
            again = self.read_config(Fields(values, "its config"))
        except InputError as error:
            raise UnsupportedError(f"{self.model_type} cannot express this model: {error}") from None
        found = compare(config.in_effect(), again.in_effect(), _FP32_ROUNDING)
        if differing := dict.fromkeys(each.path.removeprefix("layers.") for each in found):
            raise MismatchError(self.model_type, list(differing))
        return values


class MismatchError(UnsupportedError):
    """A family would turn a model into another one."""

    def __init__(self, model_type: str, paths: Sequence[str]) -> None:
        super().__init__(f"{model_type} cannot express this model's {', '.join(paths)}.")
        self.paths = paths


def _unmodelled_keys(fields: Fields, fixed: Mapping[str, Any]) -> list[Rule]:
    """A key that only repeats what the family always has changes nothing."""
    repeated = _QK_NORM_KEYS if fixed.get("attention.qk_norm") else ()
    unread = (key for key in UNMODELLED if key in fields.values and fields.prefix + key not in fields.asked)
    return [Requires(key, UNMODELLED[key], also=[True] if key in repeated else []) for key in unread]

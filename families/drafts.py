"""Multi-token prediction layers, with which a server drafts tokens, as Hugging Face folders store and count them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..canonical.checkpoint import text_section

COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_APART = re.compile(r"(^|\.)mtp\w*\.|nextn|\.eh_proj\.")
_LAYER = re.compile(r"(model\.)?(language_model\.(model\.)?)?layers\.(?P<index>\d{1,9})\.")


class DraftNames(NamedTuple):
    """Where a family has its one draft layer. `{}` is the model's layer count."""

    count_key: str
    layer: str
    """The prefix of the tensors that any layer has."""
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str
    copies: Mapping[str, str]
    """Tensors that repeat the model's own, by the canonical name of each."""

    def numbered(self, layers: int) -> DraftNames:
        def filled(name: str) -> str:
            return name.format(layers)

        names = (self.layer, self.projection, self.embedding_norm, self.hidden_norm, self.final_norm)
        layer, projection, embedding_norm, hidden_norm, final_norm = map(filled, names)
        copies = {canonical: filled(name) for canonical, name in self.copies.items()}
        return DraftNames(self.count_key, layer, projection, embedding_norm, hidden_norm, final_norm, copies)


_OWN_MODULE = DraftNames(
    "mtp_num_hidden_layers",
    "mtp.layers.0.",
    "mtp.fc.weight",
    "mtp.pre_fc_norm_embedding.weight",
    "mtp.pre_fc_norm_hidden.weight",
    "mtp.norm.weight",
    {},
)
_AFTER_THE_LAST = DraftNames(
    "num_nextn_predict_layers",
    "model.layers.{}.",
    "model.layers.{}.eh_proj.weight",
    "model.layers.{}.enorm.weight",
    "model.layers.{}.hnorm.weight",
    "model.layers.{}.shared_head.norm.weight",
    {"embed.weight": "model.layers.{}.embed_tokens.weight", "head.weight": "model.layers.{}.shared_head.head.weight"},
)
DRAFT_NAMES = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _OWN_MODULE),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa"), _AFTER_THE_LAST),
}
"""By model type. The draft layers of other families are kept only under their stored names."""


def is_draft(name: str, config: Mapping[str, Any]) -> bool:
    """They are a module of their own, or follow the model's last layer."""
    if _APART.search(name):
        return True
    layer, layers = _LAYER.match(name), text_section(config).get("num_hidden_layers")
    return bool(layer and isinstance(layers, int) and int(layer["index"]) >= layers)


def false_counts(config: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """The keys that promise draft layers which are not among `names`. A server would fail, or draft at random."""
    stated = [*_stated(config), *_stated(text_section(config))]
    return [] if not stated or any(is_draft(name, config) for name in names) else stated


def with_true_counts(config: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return _without_drafts(config) if false_counts(config, names) else dict(config)


def _stated(section: Mapping[str, Any]) -> list[str]:
    return [key for key in COUNTS if section.get(key)]


def _without_drafts(section: Mapping[str, Any]) -> dict[str, Any]:
    parts = {key: _without_drafts(value) for key, value in section.items() if isinstance(value, Mapping)}
    return {**section, **parts, **dict.fromkeys(_stated(section), 0)}

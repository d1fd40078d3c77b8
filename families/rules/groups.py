"""Rules that are made of other rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.base import Part
from ...common.fields import Fields
from .draft import Draft
from .keys import Rule
from .stated import with_defaults


@dataclass(frozen=True)
class Section:
    """Rules for the keys of a nested object, and what transformers takes for those that it lacks."""

    name: str
    rules: Sequence[Rule]
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def read(self, fields: Fields, draft: Draft) -> None:
        section = with_defaults(fields.section(self.name), self.defaults)
        for rule in self.rules:
            rule.read(section, draft)

    def write(self, config: Config) -> Mapping[str, Any]:
        return {self.name: _written(self.rules, config)}


@dataclass(frozen=True)
class OnlyWith:
    """Rules whose keys are written only for a model that has a part of this kind."""

    kind: type[Part]
    rules: Sequence[Rule]

    def read(self, fields: Fields, draft: Draft) -> None:
        for rule in self.rules:
            rule.read(fields, draft)

    def write(self, config: Config) -> Mapping[str, Any]:
        return _written(self.rules, config) if config.find(self.kind) else {}


def _written(rules: Sequence[Rule], config: Config) -> dict[str, Any]:
    return {key: value for rule in rules for key, value in rule.write(config).items()}

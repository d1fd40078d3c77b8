"""For layouts without a config.json: the reader puts what it found into that file's keys, and `--set` applies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...canonical.config import Config
from ...canonical.model import Generation
from ...common.fields import Fields
from ...families import family_for
from ..base import Overrides, overridden
from .generation import read_generation


class Configured(NamedTuple):
    config: Config
    family: str
    generation: Generation


def config_from_keys(values: Mapping[str, Any], origin: str, overrides: Overrides) -> Configured:
    with overridden(Fields(values, origin), overrides) as fields:
        family = family_for(fields)
        return Configured(family.read_config(fields), family.model_type, read_generation([fields], None))

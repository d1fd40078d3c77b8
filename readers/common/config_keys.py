"""For layouts without a config.json: the reader puts what it found into that file's keys, and `--set` applies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...canonical.config import Config
from ...canonical.generation import Generation
from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...common.fields import Fields
from ...families import family_for
from ...tensors.tensor import Tensor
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


def matrix(tensors: Mapping[str, Tensor], name: str, origin: object) -> Tensor:
    """A tensor whose shape gives some of the model's sizes."""
    if name not in tensors or len(tensors[name].shape) != 2 or not tensors[name].size:
        raise InputError(f"{origin} holds no matrix {name}. It holds: {listing(tensors)}.")
    return tensors[name]


def guess(overrides: Overrides, key: str, value: object, what: str) -> list[str]:
    """The warning for a guess, unless `--set` has given the value or the object that holds it."""
    if key in overrides or key.partition(".")[0] in overrides:
        return []
    message = f"The checkpoint does not store {what}: assumed {value}. If that is wrong, use --set {key}=VALUE."
    return [Coded("value-assumed", message)]

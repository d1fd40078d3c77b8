"""Which of TensorRT-LLM's classes a model gets."""

from __future__ import annotations

from ...canonical.features import features_of
from ...canonical.model import DecoderModel
from ...common.errors import UnsupportedError
from ..base import MissingFeatureError
from .architecture import Architecture
from .classes import ARCHITECTURES
from .rotary import scaling_objections

FEATURES = frozenset().union(*(architecture.features for architecture in ARCHITECTURES))
_WAY_OUT = "TensorRT-LLM's PyTorch backend may serve it: use `weightcast export hf`."


def architectures_for(model: DecoderModel) -> list[Architecture]:
    """The classes that compute this model, best first. If there is none, the error says why the nearest does not."""
    config, present = model.config, features_of(model.config)

    def lacking(architecture: Architecture) -> list[str]:
        return [name for name in present if name not in architecture.features]

    def objections(architecture: Architecture) -> list[str]:
        """A class's own objections may assume that the features fit."""
        if absent := sorted(architecture.needs.difference(present)):
            return [f"a model without {name}" for name in absent]
        if lacking(architecture):
            return []
        own = [text for objection in architecture.objections for text in objection(config)]
        return [*own, *scaling_objections(config, architecture.scalings)]

    def distance(architecture: Architecture) -> int:
        return len(lacking(architecture)) + len(objections(architecture))

    def is_foreign(architecture: Architecture) -> bool:
        return model.family not in architecture.families

    if fitting := [architecture for architecture in ARCHITECTURES if not distance(architecture)]:
        return sorted(fitting, key=is_foreign)
    nearest = min(ARCHITECTURES, key=lambda each: (is_foreign(each), distance(each)))
    if lacking(nearest):
        raise MissingFeatureError("trtllm", lacking(nearest), f"Its nearest class is {nearest.name}. {_WAY_OUT}")
    raise UnsupportedError(
        f"trtllm's nearest class, {nearest.name}, cannot express {'; '.join(objections(nearest))}. {_WAY_OUT}"
    )

"""What a model class of TensorRT-LLM declares."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.features import features_of
from ...canonical.model import DecoderModel

Keys = Callable[[Config], Mapping[str, Any]]
Objection = Callable[[Config], Iterable[str]]
"""Names what a class cannot express of a model whose features it has."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ANY = names("sliding-window norm-offset no-norm-gain embedding-scale projected-embedding")
"""Windows are a setting of the server, and the rest goes into the weights."""
_BIAS_FEATURES = {"qkv": "qkv-bias", "out": "output-bias", "mlp": "mlp-bias", "head": "head-bias"}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    families: frozenset[str]
    """Those that it is meant for. They only settle a tie."""
    needs: frozenset[str] = frozenset()
    """The features that its graph always has."""
    allows: frozenset[str] = frozenset()
    keys: tuple[Keys, ...] = ()
    """Its own keys of config.json."""
    objections: tuple[Objection, ...] = ()
    scalings: frozenset[str] = names("linear dynamic llama3 yarn")
    biases: frozenset[str] = frozenset()
    """Those of qkv, out, mlp and head that it insists on. Zeros stand in for the missing."""
    joint_biases: frozenset[str] = frozenset()
    """Those that one key switches on together."""
    later_norms: Mapping[str, str] = field(default_factory=lambda: {"mlp_norm": "post_layernorm"})
    """What it calls the norms that follow attention."""
    fuses_gate: bool = False
    rotates_neighbours: bool = False
    """Whether rope pairs channel 2i with 2i + 1."""
    adds_biases_before_sum: bool = False
    """Whether each rank of a parallel block adds its output biases, so that only one may hold them."""
    embedding_axes: tuple[int, ...] = ()
    """If it always splits the embedding, the axes along which it can."""
    pipelines: bool = True
    takes_rowwise_fp8: bool = False
    """That scheme replaces the norms, attention and MLP with simpler classes, which suit only some graphs."""

    @property
    def features(self) -> frozenset[str]:
        padded = {_BIAS_FEATURES[bias] for bias in self.biases | self.joint_biases}
        if "layer-norm" in self.needs:
            padded.add("no-norm-bias")
        return _ANY | self.needs | self.allows | padded

    def adapt(self, model: DecoderModel) -> DecoderModel:
        """The same function, with exactly the tensors that this class holds."""
        held = self.needs | self.allows
        model = rewrite.fold_norm_offset(rewrite.fold_projections(model))
        if "embedding-scale" not in held:
            model = rewrite.fold_embedding_scale(model)
        model = rewrite.with_whole_norms(model, bias="no-norm-bias" not in held)
        present = features_of(model.config)
        has_joint = any(_BIAS_FEATURES[bias] in present for bias in self.joint_biases)
        biases = self.biases | self.joint_biases if has_joint else self.biases
        return rewrite.untie(rewrite.with_zero_biases(model, **dict.fromkeys(biases, True)))

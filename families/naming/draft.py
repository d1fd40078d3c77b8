"""How a kind of checkpoint names a multi-token prediction layer, in both directions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.model import DecoderModel, DraftLayer
from ...canonical.parts.norm import Norm
from ...canonical.parts.streams import GatedStreams
from ...tensors.compose import concat, split
from ...tensors.tensor import Tensor
from . import Naming, Slot, Slots

NamingT = TypeVar("NamingT", bound="DraftNaming")


@dataclass(frozen=True)
class DraftNaming:
    stem: str
    """Starts all its names. `{index}` counts the draft layers from 0, and `{number}` on from the model's layers."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """Those that it names otherwise than the model does. With "head", it has an lm_head of its own."""
    layer: str = ""
    """Follows the stem in the names of the tensors that any layer has."""
    projections: Sequence[str] = ("eh_proj",)
    """One matrix, or its halves for the embedding and for the hidden state."""
    norms: tuple[str, str] = ("enorm", "hnorm")
    """Of the embedding, and of the hidden state."""
    is_dense: bool = False
    """Whether it has a plain MLP even if the model's last layer has experts."""
    most: int = 1
    """How many a model may have."""

    def numbered(self: NamingT, index: int, model: DecoderModel) -> NamingT:
        return replace(self, stem=self.stem.format(index=index, number=len(model.config.layers) + index))

    @property
    def joint_names(self) -> list[str]:
        """Of the two norms, and then of the projection."""
        return [f"{self.stem}{module}.weight" for module in (*self.norms, *self.projections)]

    def slots(self, naming: Naming, config: Config) -> dict[str, Slot]:
        """All but the projection and its norms. `naming` is the model's, and `config` the draft layer's."""
        own = replace(naming.having(self.modules), base="", layer=self.layer)
        _, *after_embedding = own.slots(config.with_head(tied="head" not in self.modules)).groups
        return {self.stem + name: slot for name, slot in Slots(after_embedding).items()}

    def read(
        self, stored: Mapping[str, Tensor], slots: Mapping[str, Slot], config: Config, model: DecoderModel
    ) -> DraftLayer | None:
        """None unless `stored` has each of its tensors, in its shape."""
        size, has_own_head = config.hidden_size, "head" in self.modules
        projections, norms = self.joint_names[2:], self.joint_names[:2]
        shapes = {name: slot.shape for name, slot in slots.items()}
        shapes |= dict.fromkeys(projections, (size, 2 * size // len(projections)))
        streams = config.find(GatedStreams)  # Each of these has its own gains.
        shapes |= {norms[0]: (size,), norms[1]: (size * streams.count if streams else size,)}
        if any(name not in stored or stored[name].shape != shape for name, shape in shapes.items()):
            return None
        config = config.with_head(tied=model.config.head.tied and not has_own_head)
        own = {name: each for held, slot in slots.items() for name, each in slot.read(stored[held]).items()}
        tensors = {name: own.get(name) or model[name] for name in config.shapes()}
        decoder = rewrite.fold_norm_offset(DecoderModel(tensors, model.layout, config=config))
        embedding_norm, hidden_norm = (_shifted(stored[name], _gain_shift(config)) for name in norms)
        projection = concat([stored[name] for name in projections], axis=1)
        return DraftLayer(decoder, projection, embedding_norm, hidden_norm, has_own_head)

    def write(self, draft: DraftLayer, naming: Naming, model: DecoderModel) -> dict[str, Tensor]:
        """The inverse of `read`, with gains as `model` stores its own."""
        shift = -_gain_shift(model.config)
        decoder = rewrite.untie(rewrite.with_norm_offset(draft.decoder, bool(shift)))
        gains = [_shifted(gain, shift) for gain in (draft.embedding_norm, draft.hidden_norm)]
        projections = split(draft.projection, len(self.projections), axis=1)
        return {
            **dict(zip(self.joint_names, [*gains, *projections], strict=True)),
            **{name: slot.write(decoder.tensors) for name, slot in self.slots(naming, decoder.config).items()},
        }


def _gain_shift(config: Config) -> int:
    """What is added to a stored gain to make it whole."""
    return int(any(norm.offset for norm in config.find_all(Norm)))


def _shifted(gain: Tensor, shift: int) -> Tensor:
    return gain.map(lambda values: values + shift) if shift else gain

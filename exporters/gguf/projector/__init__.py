"""A model's towers as the second file that llama.cpp takes with `--mmproj`. docs/reference/gguf-vision.md has more."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ....canonical.model import DecoderModel
from ....common.errors import InputError, UnsupportedError, listing
from ....runtime_formats.gguf.writer import Value
from ....tensors.dtypes import F16, F32, DType
from ....tensors.tensor import Tensor
from ...other_parts import floats_of, tower_names, whole_checkpoint
from .sources import TEXT_ALONE, Sources
from .towers import TOWERS, Tower

_STORED_NAME = re.compile(r"(?P<module>.+?)(?:\.linear(?=\.weight))?(?P<end>\.(weight|bias|(in|out)put_(min|max)))?")
_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
_BLOCK = re.compile(r"([va])\.blk\.(\d+)\.(.+)")
_NOT_MULTIPLIED = re.compile(r"_embd|conv")
_NOT_IN_BF16 = ("mm.input_projection.weight", "mm.patch_merger.weight")


class Projector(NamedTuple):
    keys: dict[str, Value]
    tensors: dict[str, Tensor]
    """Not yet rounded."""
    notes: list[str]

    def rounded(self, dtype: DType) -> dict[str, Tensor]:
        return {name: tensor.astype(_dtype(name, tensor, dtype)) for name, tensor in self.tensors.items()}


def tower_of(model: DecoderModel) -> Tower | None:
    """None for a model that stores no tower. One that cannot be written is refused."""
    whole, names = whole_checkpoint(model), tower_names(model)
    if whole is None or not names:
        return None
    model_type = str(whole.config.get("model_type"))
    if model_type not in TOWERS:
        raise UnsupportedError(
            f"This {model_type:.60} model has parts for images or sound ({listing(names, 1)}), and weightcast writes "
            f"llama.cpp's projector only for {listing(TOWERS, 20)}. {TEXT_ALONE}"
        )
    from ...hf.form import refuse_mlx_towers

    refuse_mlx_towers(model, whole)
    return TOWERS[model_type]


def projector_of(model: DecoderModel) -> Projector | None:
    tower, whole = tower_of(model), whole_checkpoint(model)
    if tower is None or whole is None:
        return None
    stored = floats_of(model, tower_names(model))
    sources = Sources(model, whole.fields, dict(_renamed(stored, tower)))
    keys: dict[str, Value] = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        **{f"clip.{key}": value for key, value in tower.state(sources).items()},
    }
    _refuse_missing_layers(sources.tensors, keys, whole.where)
    return Projector(keys, sources.tensors, sources.notes)


def _renamed(stored: Mapping[str, Tensor], tower: Tower) -> Iterator[tuple[str, Tensor]]:
    unknown = []
    for name, tensor in sorted(stored.items()):
        parts = _STORED_NAME.fullmatch(
            name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
        )
        assert parts
        module = parts["module"]
        if new := tower.modules.get(_NUMBER.sub("{}", module)):
            yield new.format(*_NUMBER.findall(module)) + (parts["end"] or ""), tensor
        elif not module.startswith(tower.unused):
            unknown.append(name)
    if unknown:
        raise UnsupportedError(f"llama.cpp's projector has no place for {listing(unknown, 3)}. {TEXT_ALONE}")


def _refuse_missing_layers(tensors: Mapping[str, Tensor], keys: Mapping[str, Value], where: str) -> None:
    """llama.cpp takes many tensors only if they are there, so it would compute without one that is missing."""
    blocks = [match.groups() for match in map(_BLOCK.fullmatch, tensors) if match]
    for letter, modality in (("v", "vision"), ("a", "audio")):
        count = keys.get(f"clip.{modality}.block_count", 0)
        assert isinstance(count, int)
        found = [(int(layer), rest) for kind, layer, rest in blocks if kind == letter]
        layers, kinds = {layer for layer, _ in found}, {rest for _, rest in found}
        if len(layers) != count or max(layers, default=-1) >= count or len(found) != count * len(kinds):
            raise InputError(
                f"{where} does not hold the {count} whole layers of its {modality} tower that its config calls for. "
                f"Fetch the whole checkpoint. {TEXT_ALONE}"
            )


def _dtype(name: str, tensor: Tensor, asked: DType) -> DType:
    """llama.cpp takes 16 bits only for the matrices that it multiplies by."""
    if len(tensor.shape) != 2 or _NOT_MULTIPLIED.search(name):
        return F32
    return F32 if name in _NOT_IN_BF16 and asked != F16 else asked

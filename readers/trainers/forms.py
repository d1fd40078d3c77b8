"""Opening each form of container."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, NoReturn

from ...common.errors import UnsupportedError
from ...common.fields import Fields
from ...runtime_formats.torch.reader import read_state_dict, state_dict
from ...runtime_formats.trainers import dcp, dtensors, safetensors_shards, zero
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..common.assemble import as_one_rank
from ..hf.weights import ENTRIES, entry_file, read_file, read_weights
from ..lora import WEIGHTS as ADAPTER_FILES
from . import litgpt, megatron
from .folders import PLAIN, Container, homes
from .saved import Saved


def require_whole(container: Container) -> None:
    """Raise InputError if a file is missing. This reads far less than opening does."""
    _FORMS[container.form].require_whole(container.place)


def open_container(container: Container) -> Saved:
    return _FORMS[container.form].open(container)


def _dcp(container: Container) -> Saved:
    checkpoint = dcp.Checkpoint(container.place)
    tensors = _unwrapped(checkpoint.weights(), container)
    if megatron.DIALECT.is_among(tensors):
        return megatron.from_dcp(tensors, checkpoint, container)
    return _saved("dcp", tensors, container)


def _safetensors(container: Container) -> Saved:
    tensors = _unwrapped(safetensors_shards.read_shards(container.place), container)
    return replace(_saved("dcp", tensors, container), sizes_unknown=True)


def _rank_files(container: Container) -> Saved:
    return _saved("rank-files", _unwrapped(dtensors.read_ranks(container.place), container), container)


def _deepspeed(container: Container) -> Saved:
    found = zero.read_zero(container.place)
    return Saved("deepspeed", as_one_rank(_unwrapped(found.tensors, container)), found.dtype, None, found.has_frozen)


def _litgpt(container: Container) -> Saved:
    return _saved("litgpt", read_state_dict(litgpt.weight_file(container.place)), container)


def _full_state_dict(container: Container) -> Saved:
    return _saved("state-dict", read_state_dict(container.place / "pytorch_model_fsdp.bin"), container)


def _plain(container: Container) -> Saved:
    return _saved("state-dict", _unwrapped(_plain_weights(container.place), container), container)


def _plain_weights(place: Location) -> dict[str, Tensor]:
    names = place.names()
    if not set(ENTRIES) & set(names) and (adapter := next((name for name in ADAPTER_FILES if name in names), None)):
        return read_file(place / adapter)
    return read_weights(entry_file(place, Fields({}, str(place)))).tensors


def _saved(layout: str, tensors: Mapping[str, Tensor], container: Container) -> Saved:
    """LitGPT's YAML lies beside its weights, whatever the container."""
    return Saved(layout, as_one_rank(tensors), settings=litgpt.find_settings(homes(container)))


def _unwrapped(tensors: dict[str, Tensor], container: Container) -> dict[str, Tensor]:
    """A LightningModule keeps the model in an attribute of any name. The head, or peft's prefix, shows which."""
    tensors = state_dict(tensors, str(container.place))
    holder = next(iter(tensors)).partition(".")[0] + "."
    is_held = any(name.startswith((f"{holder}lm_head.", f"{holder}base_model.model.")) for name in tensors)
    if is_held and all(name.startswith(holder) for name in tensors):
        return {name.removeprefix(holder): tensor for name, tensor in tensors.items()}
    return tensors


def _refuse_torchtitan_pickle(container: Container) -> NoReturn:
    raise UnsupportedError(
        f"{container.place} has a metadata.pkl, from torchtitan's torch_checkpointing checkpointer, which weightcast "
        "does not read. Save with its default checkpointer."
    )


class _Form(NamedTuple):
    open: Callable[[Container], Saved]
    require_whole: Callable[[Location], object] = lambda place: None


_FORMS = {
    "dcp": _Form(_dcp, dcp.metadata_files),
    "dcp-safetensors": _Form(_safetensors, safetensors_shards.shard_files),
    "rank-files": _Form(_rank_files, dtensors.rank_files),
    "deepspeed": _Form(_deepspeed, zero.Files),
    "megatron-ranks": _Form(megatron.from_rank_folders, megatron.RankFolders),
    "litgpt": _Form(_litgpt),
    "full-state-dict": _Form(_full_state_dict),
    "torchtitan-pickle": _Form(_refuse_torchtitan_pickle),
    PLAIN: _Form(_plain, _plain_weights),
}

"""Opening each form of container."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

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
    checks: dict[str, Callable[[Location], object]] = {
        "dcp": dcp.metadata_files,
        "dcp-safetensors": safetensors_shards.shard_files,
        "rank-files": dtensors.rank_files,
        "deepspeed": zero.Files,
        "megatron-ranks": megatron.RankFolders,
        PLAIN: _plain_weights,
    }
    if container.form in checks:
        checks[container.form](container.place)


def open_container(container: Container) -> Saved:
    place = container.place

    def saved(layout: str, tensors: Mapping[str, Tensor]) -> Saved:
        """LitGPT's YAML lies beside its weights, whatever the container."""
        return Saved(layout, as_one_rank(tensors), settings=litgpt.find_settings(homes(container)))

    match container.form:
        case "dcp":
            checkpoint = dcp.Checkpoint(place)
            tensors = _unwrapped(checkpoint.weights(), place)
            if megatron.DIALECT.is_among(tensors):
                return megatron.from_dcp(tensors, checkpoint, container)
            return saved("dcp", tensors)
        case "dcp-safetensors":
            return replace(saved("dcp", _unwrapped(safetensors_shards.read_shards(place), place)), sizes_unknown=True)
        case "rank-files":
            return saved("rank-files", _unwrapped(dtensors.read_ranks(place), place))
        case "deepspeed":
            tensors, dtype, has_frozen = zero.read_zero(place)
            return Saved("deepspeed", as_one_rank(_unwrapped(tensors, place)), dtype, has_frozen=has_frozen)
        case "megatron-ranks":
            return megatron.from_rank_folders(container)
        case "litgpt":
            return saved("litgpt", read_state_dict(litgpt.weight_file(place)))
        case "full-state-dict":
            return saved("state-dict", read_state_dict(place / "pytorch_model_fsdp.bin"))
        case "torchtitan-pickle":
            raise UnsupportedError(
                f"{place} has a metadata.pkl, from torchtitan's torch_checkpointing checkpointer, which weightcast "
                "does not read. Save with its default checkpointer."
            )
    return saved("state-dict", _unwrapped(_plain_weights(place), place))


def _plain_weights(place: Location) -> dict[str, Tensor]:
    names = place.names()
    if not set(ENTRIES) & set(names) and (adapter := next((name for name in ADAPTER_FILES if name in names), None)):
        return read_file(place / adapter)
    return read_weights(entry_file(place, Fields({}, str(place)))).tensors


def _unwrapped(tensors: dict[str, Tensor], place: Location) -> dict[str, Tensor]:
    """A LightningModule keeps the model in an attribute of any name. The head, or peft's prefix, shows which."""
    tensors = state_dict(tensors, str(place))
    holder = next(iter(tensors)).partition(".")[0] + "."
    is_held = any(name.startswith((f"{holder}lm_head.", f"{holder}base_model.model.")) for name in tensors)
    if is_held and all(name.startswith(holder) for name in tensors):
        return {name.removeprefix(holder): tensor for name, tensor in tensors.items()}
    return tensors

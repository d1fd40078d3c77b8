"""From a checkpoint's own tensor names to the canonical ones. Every message uses the checkpoint's names."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ...canonical.config import Config
from ...canonical.model import Model
from ...common.errors import InputError, listing
from ...families import Family
from ...families.naming import Naming, Slot
from ...tensors.tensor import Tensor


def assemble(family: Family, config: Config, raw: Mapping[str, Tensor], where: str) -> Model:
    """The model that `raw` holds. Whether its head is tied goes by what is stored as well as by the config."""
    naming, slots = best_naming(family, config.with_head(tied=False), raw)
    left_out = [name for name in raw if name not in slots and naming.is_left_out(name)]
    stored = {
        name: raw[name] for name in raw if name in slots or not (naming.is_buffer(name) or naming.is_left_out(name))
    }
    embed, head = (name_holding(slots, part) for part in ("embed.weight", "head.weight"))
    if config.head.tied and embed not in stored and head in stored:
        stored[embed] = stored[head]
    tied = stored[head] is stored.get(embed) if head in stored else config.head.tied
    if tied:
        stored.pop(head, None)
        del slots[head]
    _check_names(slots, stored, where, head)
    tensors: dict[str, Tensor] = {}
    for name, slot in slots.items():
        check_shape(stored[name], slot, config)
        tensors.update(slot.read(stored[name]))
    warning = f"Only the text model is read. {len(left_out)} tensors are left out: {listing(left_out, 2)}."
    return Model(config.with_head(tied=tied), tensors, "hf", family.model_type, warnings=(warning,) if left_out else ())


def name_holding(slots: Mapping[str, Slot], canonical: str) -> str:
    return next(name for name, slot in slots.items() if slot.holds(canonical))


def best_naming(family: Family, config: Config, names: Collection[str]) -> tuple[Naming, dict[str, Slot]]:
    """The naming of the family that accounts for most of `names`, and its slots."""
    return max(_namings(family, config), key=lambda each: sum(name in each[1] for name in names))


def _namings(family: Family, config: Config) -> Iterator[tuple[Naming, dict[str, Slot]]]:
    for naming in family.namings:
        slots = naming.slots(config)
        yield naming, slots
        yield naming, {name.removeprefix(naming.base): slot for name, slot in slots.items()}


def _check_names(slots: Mapping[str, Slot], stored: Mapping[str, Tensor], where: str, head: str) -> None:
    missing = [name for name in slots if name not in stored]
    extra = [name for name in stored if name not in slots]
    if missing == [head]:
        instead = f", but {listing(extra)}" if extra else ""
        raise InputError(
            f"{where} has no {head}{instead}: it was saved without its language-model head, or for another task. "
            "Export the whole model; or, if its head is its embedding, add --set tie_word_embeddings=true."
        )
    if missing:
        instead = f" It has these instead: {listing(extra, 3)}." if extra else ""
        raise InputError(
            f"{where} lacks tensors that its config calls for: {listing(missing)}.{instead} "
            "Fetch the whole checkpoint, or correct the config with --set KEY=VALUE."
        )
    if extra:
        raise InputError(
            f"{where} has tensors that its config has no place for: {listing(extra)}. "
            "Leaving them out could change the model: correct the config with --set KEY=VALUE, or remove them."
        )


def check_shape(tensor: Tensor, slot: Slot, config: Config) -> None:
    if tensor.shape == slot.shape:
        return
    remedy = "KEY=VALUE"
    if slot.specs[0].role in ("embedding", "lm_head") and tensor.shape[1:] == slot.shape[1:]:
        remedy = f"vocab_size={tensor.shape[0]} (it says {config.vocab_size})"
    raise InputError(
        f"{tensor.label} has shape {list(tensor.shape)}, but the config implies {list(slot.shape)}. "
        f"If the weights are right, correct the config with --set {remedy}."
    )

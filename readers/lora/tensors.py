"""Merging an adapter into a canonical model.

An adapter speaks of the modules of a transformers model, so each is joined from its canonical tensors, changed, and
split again. All three steps are lazy, and the base may have come from any layout.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.model import Model
from ...common.errors import InputError, UnsupportedError, listing
from ...families import Family, families_expressing
from ...families.naming import Naming, Slot
from ...tensors.tensor import Tensor
from ..common.assemble import best_naming, name_holding
from ..common.checks import differing_blocks
from .adapter import Change
from .update import expect_shape

EMBED, HEAD = "embed.weight", "head.weight"


def merge(base: Model, changes: Mapping[str, Change], where: str) -> Model:
    family, naming, slots = _naming(base, changes)
    left_out = [module for module in changes if naming.is_left_out(module)]
    changes = {module: change for module, change in changes.items() if module not in left_out}
    _check_claimed(base, family, slots, changes, where)
    model = _with_needed_biases(rewrite.untie(base), slots, changes)
    ends = (name_holding(slots, part).removesuffix(".weight") for part in (EMBED, HEAD))
    sides = [changes[module] for module in ends if module in changes]
    config = _with_vocabulary(model.config, sides)
    _, slots = best_naming(family.namings, config, [f"{module}.weight" for module in changes])
    tensors = dict(model.tensors)
    if sides and _all_alike([base[EMBED], base.head]) and _all_alike([c.base_weight for c in sides if c.base_weight]):
        tensors[EMBED] = tensors[HEAD] = _shared_table(base[EMBED], sides)
        changes = changes | {change.module: change.beyond_the_shared() for change in sides}
    for module, change in changes.items():
        _apply(change, slots[f"{module}.weight"], slots.get(f"{module}.bias"), tensors)
    _check_vocabulary(tensors, config, where)
    if tensors[HEAD] is tensors[EMBED]:
        config = config.with_head(tied=True)
        del tensors[HEAD]
    skipped = [f"The adapter's {len(left_out)} modules outside the text model are left out."] if left_out else []
    return replace(base, config=config, tensors=tensors, warnings=(*base.warnings, *skipped), source_dtype=base.dtype)


def _naming(model: Model, changes: Mapping[str, Change]) -> tuple[Family, Naming, dict[str, Slot]]:
    """The base's own family; or, if its layout did not say, whichever fits both it and the adapter."""
    config, names = model.config.with_head(tied=False), [f"{module}.weight" for module in changes]
    expressing = (family for family, _ in families_expressing(config, model.family))
    first = next(expressing)
    families = [first] if first.model_type == model.family else [first, *expressing]
    found = ((family, *best_naming(family.namings, config, names)) for family in families)
    return max(found, key=lambda each: sum(name in each[2] for name in names))


def _check_claimed(
    base: Model, family: Family, slots: Mapping[str, Slot], changes: Mapping[str, Change], where: str
) -> None:
    if unknown := [module for module in changes if f"{module}.weight" not in slots]:
        raise InputError(
            f"The adapter {where} changes modules that this {family.model_type} model does not have: "
            f"{listing(unknown)}. Use the base model that it was trained on."
        )
    for module, change in changes.items():
        slot = slots[f"{module}.weight"]
        if change.saved("bias") and f"{module}.bias" not in slots:
            raise InputError(f"The adapter {where} has a bias for {module}, and the base has none. Use its own base.")
        if base.family not in (None, family.model_type) and (len(slot.shape) == 1 or slot.holds(EMBED)):
            raise UnsupportedError(
                f"The adapter {where} changes {module}, which the {base.layout} layout may hold in another form than "
                "it was trained in. Merge it into the original checkpoint."
            )


def _with_needed_biases(model: Model, slots: Mapping[str, Slot], changes: Mapping[str, Change]) -> Model:
    """`lora_bias` may give a module the first bias that it has."""
    biased = (slots[f"{module}.weight"] for module, change in changes.items() if "b_bias" in change.tensors)
    roles = {spec.role for slot in biased for spec in slot.specs}
    qkv, out = bool(roles & {"query", "key", "value"}), "attention_output" in roles
    return rewrite.with_zero_biases(model, qkv=qkv, out=out, mlp="mlp" in roles, head="lm_head" in roles)


def _with_vocabulary(config: Config, changes: list[Change]) -> Config:
    """A saved embedding or head sets the size, and trained rows that continue the table raise it."""
    size = next((saved.rows for change in changes if (saved := change.saved("weight"))), config.vocab_size)
    ids = (id for change in changes if "rows" in change.tensors for id in change.settings.token_ids(change.module))
    return config.with_embedding(vocab_size=max(size, max(ids, default=0) + 1))


def _all_alike(tables: list[Tensor]) -> bool:
    """Checkpoints may store a copy of a tied head, which transformers ties again. Only all its rows tell a copy."""
    pairs = (pair for pair in itertools.pairwise(tables) if pair[0] is not pair[1])
    return all(first.shape == second.shape and not any(differing_blocks(first, second)) for first, second in pairs)


def _shared_table(table: Tensor, sides: list[Change]) -> Tensor:
    """What a tied embedding and head have in common: the base's saved weight, and trained rows."""
    if saved := next((change.base_weight for change in sides if change.base_weight), None):
        expect_shape(saved, (saved.rows, table.columns))
        table = saved
    return next((change.with_trained_rows(table) for change in sides if "rows" in change.tensors), table)


def _apply(change: Change, weight_slot: Slot, bias_slot: Slot | None, tensors: dict[str, Tensor]) -> None:
    for slot, saved in ((weight_slot, change.saved("weight")), (bias_slot, change.saved("bias"))):
        if slot and saved:
            expect_shape(saved, slot.shape)
            tensors.update(slot.read(saved))
    if "rows" in change.tensors:
        part = weight_slot.specs[0].name
        tensors[part] = change.with_trained_rows(tensors[part])
    if low_rank := change.low_rank:
        weight = weight_slot.join(tensors)
        expect_shape(weight, weight_slot.matrix_shape)
        tensors.update(weight_slot.split(low_rank.merged(weight)))
    if low_rank and low_rank.bias and bias_slot:
        tensors.update(bias_slot.split(low_rank.merged_bias(bias_slot.join(tensors))))


def _check_vocabulary(tensors: Mapping[str, Tensor], config: Config, where: str) -> None:
    for name, what in ((EMBED, "embedding"), (HEAD, "output head"), ("head.bias", "output bias")):
        if name in tensors and tensors[name].rows != config.vocab_size:
            raise InputError(
                f"The adapter {where} has a vocabulary of {config.vocab_size}, but no {what} of that size, and the "
                f"base's has {tensors[name].rows} rows. Save the adapter with save_embedding_layers=True."
            )

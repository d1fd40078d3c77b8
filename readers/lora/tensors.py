"""Merging an adapter into a canonical model.

An adapter speaks of the modules of a transformers model, so the canonical tensors are written under those names,
changed by name, and read again. All three steps are lazy, and the base may have come from any layout.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...canonical import rewrite
from ...canonical.model import DecoderModel
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ...families import Family, families_expressing
from ...families.naming import Naming, Slot, Slots
from ..common.assemble import best_naming
from .adapter import Adapter, Change
from .ends import Ends, merge_named
from .names import Names
from .places import Parameters

EMBED, HEAD = "embed.weight", "head.weight"


def merge_canonical(base: DecoderModel, adapter: Adapter) -> DecoderModel:
    family, naming, slots = _naming(base, adapter.changes)
    left_out = [module for module in adapter.changes if naming.is_left_out(module)]
    adapter = replace(adapter, changes={name: each for name, each in adapter.changes.items() if name not in left_out})
    _refuse_other_forms(base, family, slots, adapter)
    model = _with_needed_biases(rewrite.untie(base), slots, adapter.changes)
    _, slots = best_naming(family.namings, model.config, [f"{module}.weight" for module in adapter.changes])
    ends = Ends(slots.name_holding(EMBED), slots.name_holding(HEAD))

    before = {name: slot.write(model.tensors) for name, slot in slots.items()}
    parameters = Parameters(before, Names({"model_type": family.model_type}))

    def is_transposed(name: str) -> bool:
        return slots[name].is_transposed and len(slots[name].shape) == 2

    merge_named(parameters, adapter, ends, is_transposed, family.model_type)
    tensors = dict(model.tensors)
    for name, tensor in parameters.tensors.items():
        if tensor is not before[name]:
            tensors.update(slots[name].read(tensor))

    config = model.config.with_embedding(vocab_size=tensors[EMBED].rows)
    if tensors[HEAD] is tensors[EMBED]:
        config = config.with_head(tied=True)
        del tensors[HEAD]
    skipped = Coded("adapter-left-out", f"The adapter's {len(left_out)} modules outside the text model are left out.")
    warnings = (*base.warnings, *([skipped] if left_out else []))
    return replace(base, config=config, tensors=tensors, warnings=warnings, source_dtype=base.dtype)


def _naming(model: DecoderModel, changes: Mapping[str, Change]) -> tuple[Family, Naming, Slots]:
    """The base's own family; or, if its layout did not say, whichever fits both it and the adapter."""
    config, names = model.config.with_head(tied=False), [f"{module}.weight" for module in changes]
    expressing = (family for family, _ in families_expressing(config, model.family))
    first = next(expressing)
    families = [first] if first.model_type == model.family else [first, *expressing]
    found = ((family, *best_naming(family.namings, config, names)) for family in families)
    return max(found, key=lambda each: sum(name in each[2] for name in names))


def _refuse_other_forms(base: DecoderModel, family: Family, slots: Mapping[str, Slot], adapter: Adapter) -> None:
    for module in adapter.changes if base.family not in (None, family.model_type) else ():
        slot = slots.get(f"{module}.weight")
        if slot and (len(slot.shape) == 1 or slot.holds(EMBED)):
            raise UnsupportedError(
                f"The adapter {adapter.where} changes {module}, which the {base.layout} layout may hold in another "
                "form than it was trained in. Merge it into the original checkpoint."
            )


def _with_needed_biases(model: DecoderModel, slots: Mapping[str, Slot], changes: Mapping[str, Change]) -> DecoderModel:
    """`lora_bias` may give a module the first bias that it has."""
    biased = (slots.get(f"{module}.weight") for module, change in changes.items() if "b_bias" in change.tensors)
    roles = {spec.role for slot in biased if slot for spec in slot.specs}
    qkv, out = bool(roles & {"query", "key", "value"}), "attention_output" in roles
    return rewrite.with_zero_biases(model, qkv=qkv, out=out, mlp="mlp" in roles, head="lm_head" in roles)

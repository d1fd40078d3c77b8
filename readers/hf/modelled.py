"""Reading a checkpoint through its family, as a canonical model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ...canonical.checkpoint import Checkpoint, Reading
from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.quantization import Quantization
from ...common.coded import Coded
from ...common.fields import Fields, integer
from ...families import Family, family_for, is_widely_served
from ...families.naming import Slot
from ...runtime_formats.checks import Zero
from ...runtime_formats.quantized import Decoded, decode
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..common.assemble import Expected, as_one_rank, assemble, best_naming
from .classes import family_if_any, refuse_own_class
from .tasks import refuse_other_tasks

_SPARE_BIAS = "is not zero, but the config has no place for it. Correct the config with --set KEY=VALUE."
"""Early GPTQ tools gave every module a bias, of zeros where the model has none."""


def is_known_in_full(fields: Fields) -> bool:
    """Whether the family is so widely served that a checkpoint which does not fit it is at fault, and not a variant."""
    family = family_if_any(fields)
    return family is not None and is_widely_served(family)


def has_own_code(fields: Fields) -> bool:
    """Whether the config names modelling code that may compute something else than its family."""
    code = fields.values.get("auto_map")
    if not isinstance(code, dict) or not any(str(key).startswith("AutoModel") for key in code):
        return False
    family = family_if_any(fields)
    return not (family and family.ships_code)


def read_modelled(checkpoint: Checkpoint, fields: Fields, folder: Location | None) -> DecoderModel:
    family = family_for(fields)
    refuse_other_tasks(fields, folder)
    refuse_own_class(fields, family)
    config = family.read_config(fields)
    found = decode(checkpoint.tensors, fields, folder, checkpoint.where)
    naming, slots = expected = best_naming(family.namings, config, found.floats)
    model = _assemble(family, config, expected, found, checkpoint.where)
    losses = (*model.warnings, *_own_code_warning(fields, family))
    left_out = tuple(name for name in naming.all_left_out(checkpoint.tensors) if name not in slots)
    can_be_rewritten = not (left_out or checkpoint.is_wrapper or has_own_code(fields))
    reading = Reading(
        model.config,
        model.tensors,
        losses,
        left_out=left_out,
        unread_keys=tuple(key for key in fields.values if key not in fields.asked),
        is_respelled=can_be_rewritten and _is_outdated(fields, family, model.config, expected, found.floats),
        slots=slots,
    )
    warnings = (*losses, *family.warnings(fields), *_unused_window(fields, family, config))
    return replace(model, checkpoint=replace(checkpoint, reading=reading), warnings=warnings)


def _is_outdated(fields: Fields, family: Family, config: Config, expected: Expected, names: Collection[str]) -> bool:
    """Whether it has a model type, or names for its tensors, that today's consumers do not all know."""
    stated = fields.values.get("model_type")
    if not stated or (stated != family.model_type and is_widely_served(family)):
        return True
    if stated == "mistral" and fields.values.get("layer_types"):  # Its class ignores them. Ministral's does not.
        return True
    current = family.namings[0]
    if current.name_of("embed") not in names:
        return True
    return expected.naming != current.adapted(config) and not all(name in names for name in current.slots(config))


def _own_code_warning(fields: Fields, family: Family) -> Iterator[str]:
    if (code := fields.section("auto_map").raw("AutoModelForCausalLM")) and not family.ships_code:
        yield Coded(
            "own-code-not-run",
            f"{fields.origin} names code of its own ({code}). It is not run, so this is read as {family.architecture}.",
        )


def _unused_window(fields: Fields, family: Family, config: Config) -> Iterator[str]:
    if family.model_type == "llama" and fields.get("sliding_window", integer, config.context) < config.context:
        yield Coded(
            "window-not-used",
            f"{fields.origin} gives a sliding_window, which {family.architecture} does not have, so it is not used. "
            "If the model was trained with it, add --set model_type=mistral.",
        )


def _assemble(family: Family, config: Config, expected: Expected, found: Decoded, where: str) -> DecoderModel:
    """Whether the head is tied goes by what is stored as well as by the config, as it does in transformers."""
    slots = expected.slots
    tensors, spare = found.floats_for(slots)
    embed, head = map(slots.name_holding, ("embed.weight", "head.weight"))
    if head in tensors:
        if config.head.tied and embed not in tensors:
            tensors = {**tensors, embed: tensors[head]}
        config = config.with_head(tied=tensors[head] is tensors.get(embed))
    model = assemble(config, expected, as_one_rank(tensors), where=where, layout="hf", family=family.model_type)
    return replace(
        model,
        warnings=(*model.warnings, *found.losses()),
        checks=(*model.checks, *(Zero(bias, _SPARE_BIAS) for bias in spare)),
        source_dtype=model["embed.weight"].dtype if found.modules else None,  # Quantisers leave the embedding alone.
        quantization=Quantization(dict(_kv_scales(slots, found.run_time_scales))),
    )


def _kv_scales(slots: Mapping[str, Slot], scales: Mapping[str, Tensor]) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
    """Tools put them on the projections of keys and values, or on the attention that holds those."""
    by_attention: dict[str, dict[str, Tensor]] = {}
    for name, scale in scales.items():
        module, _, kind = name.rpartition(".")
        if kind in ("k_scale", "v_scale", "kv_scale") and scale.size == 1:
            attention = module.removesuffix(f".{kind[0]}_proj")
            by_attention.setdefault(attention, {}).update(dict.fromkeys(kind.removesuffix("_scale"), scale))
    for name, slot in slots.items() if by_attention else ():
        found, layer = by_attention.get(name.rsplit(".", 2)[0], {}), slot.specs[0].layer
        if len(found) == 2 and layer is not None:
            yield layer, (found["k"], found["v"])

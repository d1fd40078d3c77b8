"""From a Hugging Face checkpoint's tensors, quantised or not, to a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.quantization import Quantization
from ...families import Family
from ...families.naming import Slot
from ...runtime_formats.checks import Zero
from ...runtime_formats.quantized import Decoded
from ...tensors.tensor import Tensor
from ..common.assemble import Expected, as_one_rank, assemble

_SPARE_BIAS = "is not zero, but the config has no place for it. Correct the config with --set KEY=VALUE."
"""Early GPTQ tools gave every module a bias, of zeros where the model has none."""


def assemble_hf(family: Family, config: Config, expected: Expected, found: Decoded, where: str) -> DecoderModel:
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

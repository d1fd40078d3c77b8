"""llama.cpp's adapters, whose factors are for the matrices as a GGUF file names, fuses and reorders them."""

from __future__ import annotations

from collections.abc import Mapping

from ...canonical import rewrite
from ...canonical.model import DecoderModel, Model
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields, number, text
from ...families import family_expressing
from ...families.naming import QKV, Slots
from ...runtime_formats.gguf.reader import read_gguf
from ...storage.location import Location
from ...tensors.compose import stack
from ...tensors.tensor import Tensor
from ..common.assemble import best_naming
from ..gguf.architectures import ARCHITECTURES
from .adapter import SAVED, Adapter, Change
from .settings import Settings
from .update import LowRank, expect_shape

_ORIGINAL = "Give --lora the PEFT adapter that it was made from."
_EMBEDDING = "token_embd.weight"
Pairs = dict[str, tuple[Tensor, Tensor]]
"""A and B, by the name of their matrix."""


def read_gguf_adapter(file: Location, base: Model) -> Adapter:
    """The adapter as one that saved each matrix whole: `base`'s, with the update added. No weights are read."""
    keys, pairs = read_factors(file)
    if not isinstance(base, DecoderModel):
        raise UnsupportedError(f"The GGUF adapter {keys.origin} needs a base that weightcast models. {_ORIGINAL}")
    untied = rewrite.untie(base)
    return _as_whole_tensors(untied, updated_matrices(keys, pairs, untied), base, keys.origin)


def read_factors(file: Location) -> tuple[Fields, Pairs]:
    contents = read_gguf(file)
    keys = Fields(contents.keys, str(file))
    _refuse_other_kinds(keys)
    return keys, _pairs(contents.tensors, keys.origin)


def updated_matrices(keys: Fields, pairs: Pairs, untied: DecoderModel) -> dict[str, Tensor]:
    """Those of the base that the adapter changes, by their canonical names."""
    slots = _slots(keys, untied, pairs)
    alpha = keys.get("adapter.lora.alpha", number, 0)
    merged: dict[str, Tensor] = {}
    for name, (a, b) in pairs.items():
        weight = slots[name].write(untied.tensors)
        merged |= slots[name].read(_updated(weight, a, b, alpha, is_embedding=name == _EMBEDDING))
    return merged


def _refuse_other_kinds(keys: Fields) -> None:
    if (keys.get("general.type", text, None), keys.get("adapter.type", text, None)) != ("adapter", "lora"):
        raise InputError(f"--lora {keys.origin} is a GGUF file, but no LoRA adapter. Give a model as the source.")
    if "adapter.alora.invocation_tokens" in keys.values:
        raise UnsupportedError(
            f"The GGUF adapter {keys.origin} acts only after its invocation tokens, so it cannot be merged. "
            "Export the base alone, and give the adapter to llama.cpp."
        )


def _pairs(tensors: Mapping[str, Tensor], where: str) -> Pairs:
    names = [name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")]
    whole = [name for name in names if f"{name}.lora_b" in tensors]
    if others := [name for name in tensors if name.rpartition(".lora_")[0] not in whole]:
        raise UnsupportedError(
            f"The GGUF adapter {where} has tensors that are no pair of factors: {listing(others)}. {_ORIGINAL}"
        )
    if not whole:
        raise InputError(f"The GGUF adapter {where} holds no tensors. {_ORIGINAL}")
    return {name: (tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]) for name in whole}


def _slots(keys: Fields, base: DecoderModel, pairs: Mapping[str, object]) -> Slots:
    stated = keys.get("general.architecture", text)
    if stated not in ARCHITECTURES:
        raise UnsupportedError(
            f"The GGUF adapter {keys.origin} is for {stated!r:.60}, which weightcast does not read. {_ORIGINAL}"
        )
    apart = ARCHITECTURES[stated].names
    slots = best_naming([apart, apart.having(dict.fromkeys(QKV, "attn_qkv"))], base.config, list(pairs)).slots
    if unknown := [name for name in pairs if name not in slots]:
        raise InputError(
            f"The GGUF adapter {keys.origin}, for {stated}, changes matrices that weightcast does not find in this "
            f"base: {listing(unknown)}. Use its own base, or the PEFT adapter that it was made from."
        )
    return slots


def _updated(weight: Tensor, a: Tensor, b: Tensor, alpha: float, is_embedding: bool) -> Tensor:
    """Each pair has a rank of its own, and an alpha of 0 stands for a scale of 1."""
    for factor in (a, b):
        expect_shape(factor, (*weight.shape[:-2], *(1, *factor.shape)[-2:]))
    if len(weight.shape) == 3:
        return stack([_updated(weight[each], a[each], b[each], alpha, False) for each in range(weight.shape[0])])
    a = a.T if is_embedding else a
    return LowRank(a, b, alpha / a.rows if alpha else 1, is_embedding).merged(weight)


def _as_whole_tensors(untied: DecoderModel, merged: Mapping[str, Tensor], base: DecoderModel, where: str) -> Adapter:
    """Under Hugging Face's names, so that it is merged as any other, and a vision tower stays."""
    if base.as_stored and base.as_stored.reading:
        slots = base.as_stored.reading.slots
    else:
        slots = family_expressing(untied.config, base.family)[0].namings[0].slots(untied.config)
    settings = Settings(Fields({"peft_type": "LORA"}, where))
    tensors = {**untied.tensors, **merged}
    changes: dict[str, Change] = {}
    for name, slot in slots.items():
        if any(spec.name in merged for spec in slot.specs):
            module, _, kind = name.rpartition(".")
            change = changes.setdefault(module, Change(module, {}, settings))
            change.tensors["copy_weight" if kind == "weight" else SAVED + kind] = slot.write(tensors)
    return Adapter(changes, settings, where)

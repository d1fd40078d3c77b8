"""Stored tensors, a naming and a config make a model. Every message uses the checkpoint's own names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...canonical.config import Config
from ...canonical.model import DecoderModel
from ...canonical.parts.tensor_spec import layer_prefix
from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...families.naming import Naming, Slots
from ...runtime_formats.checks import Same
from ...tensors.compose import concat
from ...tensors.tensor import Tensor
from ..base import KEEP_BOTH
from .tensor_parallel import Joiner, OneRank, Slices
from .wrapped_names import no_part_warnings

_CLASSIFIER_HEAD = re.compile(r"(score|classifier|qa_outputs)\.")
_VALUE_HEAD = re.compile(r"(v_head|value_head)\.")


class OtherTensorsError(InputError):
    """The stored tensors are not those that the config calls for."""

    def __init__(self, finding: str, advice: str = "", extra: Sequence[str] = (), is_another_module: bool = False):
        super().__init__(f"{finding} {advice}".strip())
        self.finding, self.extra = finding, extra
        self.is_another_module = is_another_module
        """Whether the language model is whole, and the extra tensors lie outside it."""


class HeadlessError(OtherTensorsError):
    """Only the lm_head is missing."""


class Expected(NamedTuple):
    """What a checkpoint should hold."""

    naming: Naming
    slots: Slots
    """By the checkpoint's names. The head has one even if it is tied, since it may be stored all the same."""


def best_naming(namings: Iterable[Naming], config: Config, names: Collection[str]) -> Expected:
    """The first of the namings that account for most of `names`.

    Listing the names of a large mixture is slow, so those that cannot win are not tried.
    """
    namings, stored, tried = list(namings), names if isinstance(names, Mapping) else set(names), []
    likely = [naming for naming in namings if naming.name_of("embed") in stored]
    for candidate in _candidates(likely or namings, config.with_head(tied=False)):
        if all(map(stored.__contains__, candidate.slots)) and _lies_as_declared(candidate.slots, stored):
            return candidate
        tried.append(candidate)
    return max(tried, key=lambda each: sum(map(stored.__contains__, each.slots)))


def _lies_as_declared(slots: Slots, stored: Collection[str]) -> bool:
    """Two namings may differ only in whether their matrices are transposed. The shapes tell, if there are any."""
    if not isinstance(stored, Mapping):
        return True
    _, prefix, last_layer = slots.groups[-2]
    transposed = ((stored[prefix + rest], slot) for rest, slot in last_layer.items() if slot.is_transposed)
    return all(not isinstance(tensor, Tensor) or tensor.shape == slot.shape for tensor, slot in transposed)


def _candidates(namings: Iterable[Naming], config: Config) -> Iterator[Expected]:
    for naming in (each.adapted(config) for each in namings):
        slots = naming.slots(config)
        yield Expected(naming, slots)
        if naming.base:
            yield Expected(naming, slots.without_base(naming.base))


def assemble(
    config: Config,
    expected: Expected,
    slices: Slices,
    *,
    where: str,
    layout: str,
    family: str,
    kv_heads_may_repeat: bool = False,
) -> DecoderModel:
    """The model that `slices` hold. It has checks for all that is left out as a copy, such as a tied head."""
    naming, slots = expected
    embed, head = slots.name_holding("embed.weight"), slots.name_holding("head.weight")
    if config.head.tied and (head not in slices or slices[head] == slices.get(embed)):
        slots = slots.without(head)
    missing, others = slots.compared_with(slices)
    left_out = [name for name in others if naming.is_left_out(name)]
    others = [name for name in others if not (name == head or naming.is_buffer(name) or naming.is_left_out(name))]
    spare = [name for name in others if _VALUE_HEAD.match(name) or not slices[name][0].size]
    _check_names(Expected(naming, slots), missing, [name for name in others if name not in spare], where, head)

    joiner = Joiner(config, kv_heads_may_repeat)
    tensors = _canonical_tensors(slots, slices, joiner)
    checks = joiner.checks
    if config.head.tied and head in slots:
        checks = [*checks, Same(tensors["embed.weight"], tensors.pop("head.weight"), KEEP_BOTH)]
    warnings = (*text_only_warnings(left_out), *no_part_warnings(name for name in spare if slices[name][0].size))
    return DecoderModel(tensors, layout, family, warnings=warnings, checks=tuple(checks), config=config)


def _canonical_tensors(slots: Slots, slices: Slices, joiner: Joiner) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    by_head: dict[str, list[Tensor]] = {}
    for layer, stored_prefix, group in slots.groups:
        prefix = layer_prefix(layer)
        for rest, slot in group.items():
            for name, piece in joiner.join(slot, slices[stored_prefix + rest]).items():
                name = prefix + name
                if name in tensors:  # Each head is stored alone.
                    by_head.setdefault(name, [tensors[name]]).append(piece)
                tensors[name] = piece
    tensors.update((name, concat(heads)) for name, heads in by_head.items())
    return tensors


def text_only_warnings(left_out: Sequence[str], advice: str = "`export hf` keeps them.") -> Iterator[str]:
    if left_out:
        yield Coded(
            "text-model-only",
            f"Only the text model is read. {len(left_out)} tensors are left out: {listing(left_out, 2)}. {advice}",
        )


def as_one_rank(tensors: Mapping[str, Tensor]) -> Slices:
    return OneRank(tensors)


def _check_names(expected: Expected, missing: list[str], extra: list[str], where: str, head: str) -> None:
    naming, slots = expected
    if score := next((name for name in extra if _CLASSIFIER_HEAD.match(name)), None):
        instead = f"no {head}, but " if head in missing else ""
        finding = f"{where} has {instead}{score}: it is a reward model or a classifier, not a text generator."
        advice = "If its config.json names its class in architectures, `weightcast export hf` keeps it whole."
        raise OtherTensorsError(finding, advice if missing else "", extra, is_another_module=not missing)
    of_the_head = [name for name in (head, head.removesuffix("weight") + "bias") if name in slots]
    if missing and set(missing) == set(of_the_head):
        instead = f", but {listing(extra)}" if extra else ""
        lacking = " and no ".join(of_the_head)
        finding = (
            f"{where} has no {lacking}{instead}: it was saved without its language-model head, or for another task."
        )
        tying = "; or, if its head is its embedding, add --set tie_word_embeddings=true" if missing == [head] else ""
        raise HeadlessError(finding, f"Export the whole model{tying}.", extra)
    if missing:
        instead = f" It has these instead: {listing(extra, 3)}." if extra else ""
        finding = f"{where} lacks tensors that its config calls for: {listing(missing)}.{instead}"
        raise OtherTensorsError(
            finding, "Fetch the whole checkpoint, or correct the config with --set KEY=VALUE.", extra
        )
    if extra:
        layer = re.compile(rf"({re.escape(naming.base)})?{re.escape(naming.layer.partition('{')[0])}\d")
        modules = {name.rpartition(".")[0] for name in slots}
        raise OtherTensorsError(
            f"{where} has tensors that its config has no place for: {listing(extra)}.",
            "Leaving them out could change the model: correct the config with --set KEY=VALUE, or remove them.",
            extra,
            is_another_module=not any(layer.match(name) or name.rpartition(".")[0] in modules for name in extra),
        )

"""Joining the slices into which tensor parallelism cuts a model's tensors, one for each rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...canonical.config import Config
from ...canonical.model import Check
from ...canonical.parts.tensor_spec import TensorSpec
from ...common.coded import Coded
from ...common.errors import InputError
from ...families.naming import Slot
from ...runtime_formats.checks import Same, differing_blocks
from ...runtime_formats.file_sets import refuse_repeated_rank
from ...tensors.compose import concat, split
from ...tensors.dtypes import F64
from ...tensors.tensor import Tensor

Slices = Mapping[str, Sequence[Tensor]]
"""By the checkpoint's name for a tensor, what each rank holds of it. Without tensor parallelism there is one rank."""

_NEVER_SPLIT = ("norm", "positions", "router")
_NOT_ONE_CHECKPOINT = "These are not parts of one checkpoint: fetch them again."


class OneRank(Mapping[str, Sequence[Tensor]]):
    """The `Slices` of whole tensors. It is a view, which spares a mixture a list for each."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Sequence[Tensor]:
        return [self._tensors[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def slices_by_name(ranks: Mapping[str, Mapping[str, Tensor]]) -> dict[str, list[Tensor]]:
    """Each tensor's slices, in the order of `ranks`, which are keyed by file and must all look alike."""
    (first_file, first), *others = ranks.items()
    for file, rank in others:
        for name in dict.fromkeys([*first, *rank]):
            if name not in first or name not in rank or first[name].shape != rank[name].shape:
                shapes = [list(each[name].shape) if name in each else "absent" for each in (first, rank)]
                raise InputError(
                    f"Tensor {name} is {shapes[0]} in {first_file}, but {shapes[1]} in {file}. {_NOT_ONE_CHECKPOINT}"
                )
    refuse_repeated_rank({file: map(rank.__getitem__, first) for file, rank in ranks.items()})
    return {name: [rank[name] for rank in ranks.values()] for name in first}


class Joiner:
    """Joins slices into canonical tensors, and collects the checks of the copies that it leaves out.

    A slice is stored as the tensor of a narrower model would be. So each rank fuses its own share of q, k and v, and a
    slot's steps are undone rank by rank, before joining. The axis is the one that gives the slices their shape.
    """

    def __init__(self, config: Config, kv_heads_may_repeat: bool) -> None:
        self._config = config
        self._kv_heads_may_repeat = kv_heads_may_repeat
        self._repeated_heads: list[Check] = []
        self._replicas: list[Sequence[Tensor]] = []

    @property
    def checks(self) -> list[Check]:
        of_replicas = [partial(_check_replicas, self._replicas)] if self._replicas else []
        return [*of_replicas, *self._repeated_heads]

    def join(self, slot: Slot, slices: Sequence[Tensor]) -> dict[str, Tensor]:
        """The canonical tensors of `slot`."""
        first, ranks = slices[0], len(slices)
        if first.shape == slot.shape and ranks == 1:
            return slot.read(first)
        if first.shape == slot.shape and _may_be_replicated(slot.specs[0]):
            copies = [slot.read(each) for each in slices]
            self._replicas += [[copy[spec.name] for copy in copies] for spec in slot.specs]
            return copies[0]
        for axis, repeats in self._possible_splits(slot):
            rank_slot = _slot_of_one_rank(slot, ranks, axis, repeats)
            if rank_slot and rank_slot.shape == first.shape:
                shares = [rank_slot.read(each) for each in slices]
                return {
                    spec.name: self._whole(spec, [share[spec.name] for share in shares], axis) for spec in slot.specs
                }
        raise self._wrong_shape(slot, first, ranks)

    def _possible_splits(self, slot: Slot) -> Iterator[tuple[int, int]]:
        """Each axis of the canonical tensors that may be split, with how many times each kv head is stored."""
        if slot.specs[0].role in _NEVER_SPLIT:
            return
        for axis in range(len(slot.specs[0].shape)):
            yield axis, 1
        kv = next(filter(_has_kv_heads, slot.specs), None)
        if self._kv_heads_may_repeat and kv and kv.layer is not None:
            query_heads = self._config.layers[kv.layer].attention.heads
            for repeats in range(2, query_heads // kv.heads + 1):
                yield 0, repeats

    def _whole(self, spec: TensorSpec, shares: Sequence[Tensor], axis: int) -> Tensor:
        whole = concat(shares, axis)
        if len(shares) > 1:
            whole.label += f" and {len(shares) - 1} more ranks"
        return whole if whole.shape == spec.shape else self._without_repeated_heads(spec, whole)

    def _without_repeated_heads(self, spec: TensorSpec, stored: Tensor) -> Tensor:
        """With more ranks than kv heads, neighbouring ranks hold the same head."""
        repeats = stored.shape[0] // spec.shape[0]
        heads = split(stored, spec.heads * repeats)
        advice = f"The config gives {spec.heads} kv heads: to keep all, use --set num_key_value_heads={len(heads)}."
        for index, head in enumerate(heads):
            head.label = f"Head {index} of {stored.label.removeprefix('Tensor ')}"
            if index % repeats:
                self._repeated_heads.append(Same(heads[index - index % repeats], head, advice))
        kept = concat(heads[::repeats])
        if spec.heads > 1:  # A single head is the very tensor that the checks name.
            kept.label = stored.label
        return kept

    def _wrong_shape(self, slot: Slot, first: Tensor, ranks: int) -> InputError:
        remedy = "KEY=VALUE"
        if slot.specs[0].role in ("embedding", "lm_head") and first.shape and first.shape[1:] == slot.shape[1:]:
            remedy = f"vocab_size={first.shape[0] * ranks} (it says {self._config.vocab_size})"
        in_each, in_all = (f" in each of {ranks} ranks", " for the whole") if ranks > 1 else ("", "")
        return InputError(
            f"{first.label} has shape {list(first.shape)}{in_each}, but the config implies {list(slot.shape)}{in_all}. "
            f"If the weights are right, correct the config with --set {remedy}."
        )


def _may_be_replicated(spec: TensorSpec) -> bool:
    """Going by shapes alone would take slices for copies whenever a config states too small a size."""
    if spec.role in ("attention_output", "mlp"):
        return spec.kind == "bias"  # A row-parallel layer adds it once, after the ranks' results are summed.
    return spec.role in (*_NEVER_SPLIT, "linear", "steering", "choices", "other")


def _has_kv_heads(spec: TensorSpec) -> bool:
    return spec.role in ("key", "value") and spec.heads > 0


def _slot_of_one_rank(slot: Slot, ranks: int, axis: int, kv_repeats: int) -> Slot | None:
    """`slot` with each of its tensors cut down to one rank's share, or None if they cannot be cut so."""
    specs = []
    for spec in slot.specs:
        repeats = kv_repeats if _has_kv_heads(spec) else 1
        shape, heads = list(spec.shape), spec.heads
        shape[axis], left_over = divmod(shape[axis] * repeats, ranks)
        if left_over:
            return None
        if axis == 0:
            heads, left_over = divmod(heads * repeats, ranks)
            if left_over and slot.steps:  # Steps reorder the rows of whole heads.
                return None
        specs.append(spec._replace(shape=tuple(shape), heads=heads))
    return replace(slot, specs=specs)


def _check_replicas(copies: Sequence[Sequence[Tensor]]) -> list[str]:
    """For the tensors that every rank holds whole. Training lets such copies drift apart a little."""
    drifts = [(_drift(first, other), other.label) for first, *others in copies for other in others]
    largest, label = max(drifts, default=(0.0, ""))
    if not largest:
        return []
    finding = f"The ranks' copies of norms and other unsplit tensors differ by up to {largest:.2g} ({label})."
    return [Coded("ranks-differ", f"{finding} Those of the first rank are used.")]


def _drift(first: Tensor, other: Tensor) -> float:
    largest = 0.0
    for _, ours, theirs in differing_blocks(first, other):
        ours = ours.astype(F64)
        gap = np.abs(ours - theirs.astype(F64))
        largest = max(largest, float(gap.max()))
        if gap.mean() > 0.02 + 0.1 * np.abs(ours).mean():
            raise InputError(
                f"{other.label} differs by up to {largest:.2g} from {first.label}, which it should repeat. "
                + _NOT_ONE_CHECKPOINT
            )
    return largest

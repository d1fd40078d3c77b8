"""The embedding and the lm_head under an adapter, which may untie them and may add tokens."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from ...common.errors import InputError
from ...runtime_formats.checks import differing_blocks
from ...tensors.lowrank import Replacement
from ...tensors.tensor import Tensor
from .adapter import Adapter, Change
from .by_name import apply_changes
from .completeness import refuse_incomplete
from .places import Parameters
from .update import ADDED_TOKENS, expect_shape


class Ends(NamedTuple):
    """The stored names of both tables. A tied head is among the tensors too, as the very tensor of the embedding."""

    embedding: str
    head: str


def merge_named(
    parameters: Parameters, adapter: Adapter, ends: Ends | None, is_transposed: Callable[[str], bool], model_type: str
) -> None:
    """Change `parameters.tensors`. The ends are one tensor afterwards if they are still tied."""
    changes, sizes = dict(adapter.changes), _sizes(parameters, ends) if ends else {}
    sides = {
        stored: change
        for module, change in changes.items()
        if ends and (stored := parameters.stored_name(f"{module}.weight")) and stored in ends
    }
    if ends and sides:
        changes |= {change.module: change for change in _with_shared_part_applied(parameters, ends, sides)}
        for stored, change in sides.items():
            _resize(parameters, stored, changes[change.module])
    apply_changes(parameters, adapter, changes, is_transposed, model_type)
    refuse_incomplete(parameters, adapter, shared=ends if ends and sides else ())
    if ends and sides:
        _check_vocabulary(sizes, _sizes(parameters, ends), adapter.where)


def _with_shared_part_applied(parameters: Parameters, ends: Ends, sides: dict[str, Change]) -> list[Change]:
    """Tied tables share the base's saved weight, and the embedding's trained rows unless the head has others."""
    tensors, changes = parameters.tensors, list(sides.values())
    saved = [change.base_weight for change in changes if change.base_weight]
    if not (_all_alike([tensors[name] for name in ends]) and _all_alike(saved)):
        return changes
    table = tensors[ends.embedding]
    if saved:
        expect_shape(saved[0], (saved[0].rows, table.columns))
        table = Replacement(table, saved[0])
    trained = [change for change in changes if "rows" in change.tensors]
    shares_rows = (
        sides.get(ends.embedding) in trained
        and len({change.settings.token_ids(change.module) for change in trained}) == 1
        and _all_alike([change.tensors["rows"] for change in trained])
    )
    tensors[ends.embedding] = tensors[ends.head] = trained[0].with_trained_rows(table) if shares_rows else table
    return [change.beyond_the_shared(shares_rows) for change in changes]


def _all_alike(tables: list[Tensor]) -> bool:
    """Checkpoints may store a copy of a tied head, which transformers ties again. Only all its rows tell a copy."""
    pairs = (pair for pair in itertools.pairwise(tables) if pair[0] is not pair[1])
    return all(first.shape == second.shape and not any(differing_blocks(first, second)) for first, second in pairs)


def _resize(parameters: Parameters, stored: str, change: Change) -> None:
    """A saved table sets the size of the vocabulary, so only its width must be the base's."""
    for kind, saved in change.all_saved().items():
        name = stored.removesuffix("weight") + kind
        if kind in ("weight", "bias") and (old := parameters.tensors.get(name)):
            expect_shape(saved, (saved.rows, *old.shape[1:]))
            parameters.tensors[name] = Replacement(old, saved)


def _sizes(parameters: Parameters, ends: Ends) -> dict[str, int]:
    bias = ends.head.removesuffix("weight") + "bias"
    names = {"embedding": ends.embedding, "output head": ends.head, "output bias": bias}
    return {what: parameters.tensors[name].rows for what, name in names.items() if name in parameters.tensors}


def _check_vocabulary(before: dict[str, int], after: dict[str, int], where: str) -> None:
    size = next((rows for what, rows in after.items() if rows != before[what]), None)
    for what, rows in after.items():
        if size not in (None, rows):
            raise InputError(
                f"The adapter {where} has a vocabulary of {size}, but no {what} of that size, and the base's has "
                f"{rows} rows. {ADDED_TOKENS}"
            )

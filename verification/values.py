"""Step 3: what an export should hold, given its source, against what it does hold."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass

from ..canonical.model import DecoderModel
from ..canonical.rewrite import untie
from ..common.errors import listing
from .config_differences import differences
from .export import Export
from .folds import apply_folds, folded_names
from .kept_values import is_kept, kept_faults
from .methods import checksum_faults
from .report import Step, counted, judged
from .rules import TargetRules
from .shortfalls import apply_shortfalls
from .tensor_values import compare_tensors, how_close


@dataclass(frozen=True)
class Expectation:
    source: DecoderModel
    reachable: DecoderModel
    """The nearest to the source that the target can compute."""
    shortfalls: tuple[str, ...]
    """How `reachable` differs from the source."""
    expected: DecoderModel
    """The same model again, in the export's form and not yet rounded."""
    folded: set[str]
    """The names of the tensors that a fold has computed."""


def expect(source: DecoderModel, export: Export, rules: TargetRules) -> Expectation:
    stored = export.decoder.config
    reachable, shortfalls = apply_shortfalls(rules.shortfalls, source, stored)
    expected = apply_folds(rules.folds, reachable, stored)
    return Expectation(source, reachable, shortfalls, expected, folded_names(expected, reachable))


def check_values(export: Export, rules: TargetRules, expectation: Expectation, pool: Executor) -> tuple[Step, bool]:
    """The step, and whether each tensor is exactly the source's."""
    stored, expected, kept = export.decoder, expectation.expected, is_kept(export)
    if not expected.config.head.tied:
        stored = untie(stored)
    config = rules.complete_config(stored.config, expected.config) if rules.complete_config else stored.config
    faults = [f"The config of {export.location}: {found}." for found in differences(config, expected.config)]
    summary, not_checked = "the config matches", []
    is_exact = False
    if stored.config.shapes() != expected.config.shapes():
        not_checked.append("The values, as the two configs imply different tensors.")
    elif export.why_values_differ and not kept:
        if not faults:
            return Step("not checked", f"the config matches, but {export.why_values_differ}"), False
    else:
        compared = compare_tensors(export, stored, expected, expectation.folded, pool)
        by_name = dict(zip(stored.tensors, compared, strict=True))
        checksums = {name: each.checksum for name, each in by_name.items() if each.checksum is not None}
        faults += [each.fault for each in compared if each.fault] or checksum_faults(export, checksums)
        faults += kept_faults(stored, expected, pool) if kept else []
        if unknown := [each.unknown_type for each in compared if each.unknown_type]:
            types = listing(sorted(set(unknown)))
            not_checked.append(f"The values of {counted(len(unknown), 'tensor')} in {types}, whose grid is not known.")
        values = sum(stored[name].size for name, each in by_name.items() if not each.unknown_type)
        is_exact = not faults and not any(each.changed for each in compared)
        how = how_close(compared)
        how += ", and the kept codes and scales exactly" if kept else ""
        summary = f"the config matches, and {counted(values, 'value')} {how}"
    return judged(summary, faults, limits=expectation.shortfalls, not_checked=tuple(not_checked)), is_exact

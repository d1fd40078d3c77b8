"""Step 3: what an export should hold, given its source, against what it does hold."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass, replace

from ..canonical.model import Model
from ..canonical.rewrite import untie
from ..readers.trtllm.model import CALIBRATED
from .features import differences, within_limits
from .folding import folded_names, in_form_of
from .report import Step, counted, judged
from .structure import Export
from .values import compare_tensors


@dataclass(frozen=True)
class Expectation:
    source: Model
    reachable: Model
    """The source within the target's limits."""
    limits: tuple[str, ...]
    expected: Model
    """The same model again, in the export's form and not yet rounded."""
    folded: set[str]


def expect(source: Model, export: Export) -> Expectation:
    reachable, limits = within_limits(source, export.model.config, export.target)
    expected = in_form_of(reachable, export.model.config, export.target)
    return Expectation(source, reachable, tuple(limits), expected, folded_names(expected, reachable))


def check_values(export: Export, expectation: Expectation, pool: Executor) -> Step:
    stored, expected = export.model, expectation.expected
    if not expected.config.head.tied:
        stored = untie(stored)
    config = stored.config
    if export.target == "opennmt" and not config.embedding.learned_positions:  # It stores no context length.
        config = replace(config, context=expected.config.context)
    faults = [f"The config of {export.location}: {found}." for found in differences(config, expected.config)]
    summary, not_checked = "the config matches", []
    if stored.config.shapes() != expected.config.shapes():
        not_checked.append("The values, as the two configs imply different tensors.")
    elif CALIBRATED in stored.warnings:
        if not faults:
            return Step("not checked", "the config matches, but calibration moves values by more than a rounding step")
    else:
        compared = compare_tensors(stored, expected, expectation.folded, pool)
        faults += [each.fault for each in compared if each.fault]
        how = "within their rounding step" if any(each.changed for each in compared) else "exactly"
        summary = f"the config matches, and {counted(stored.parameters, 'value')} {how}"
    return judged(summary, faults, limits=expectation.limits, not_checked=tuple(not_checked))

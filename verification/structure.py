"""Step 2: reading an export by its consumer's rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace

from ..canonical.model import Model
from ..common.errors import InputError
from ..runtime_formats.manifest import Manifest
from ..storage.location import Location
from ..tensors.tensor import Tensor
from .export import Export
from .report import Step, counted, judged
from .rules import TargetRules


def check_structure(
    location: Location,
    manifest: Manifest | None,
    target: str,
    rules: TargetRules,
    source: Model | None,
    load: Callable[[Location], Model],
    pool: Executor,
) -> tuple[Step, Export | None]:
    """The export comes back if its model can be read, even if other files have faults."""
    for dependency in rules.dependencies:
        dependency.require()
    try:
        export = rules.open_as_stored(location, source) if rules.open_as_stored else Export(location, load(location))
        model = export.model
        warnings = [warning for found in pool.map(lambda check: list(check()), model.checks) for warning in found]
        if source is None:  # Otherwise the comparison reads every value.
            list(pool.map(_read_through, model.tensors.values()))
    except InputError as error:
        return judged("", [str(error)]), None
    export = replace(export, model=replace(model, warnings=(*model.warnings, *warnings)), manifest=manifest)
    summary = f"{counted(len(model.tensors), 'tensor')} by the rules of {target}"
    return judged(summary, _file_faults(export, rules, source)), export


def _file_faults(export: Export, rules: TargetRules, source: Model | None) -> Iterator[str]:
    for check in rules.file_checks:
        try:
            yield from check(export, source)
        except InputError as error:
            yield str(error)


def _read_through(tensor: Tensor) -> None:
    """Reading fails on NaN and infinity."""
    for _ in tensor.blocks(tensor.dtype):
        pass

"""`apply`: bring the outputs that a recipe file lists up to date."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..jobs.destinations import destination_for
from ..jobs.writer import Progress
from . import registry
from .exporting import ExportReport, export
from .loading import PathLike
from .recipe_file import labelled_errors, read_recipe

Step = Callable[[Progress | None], ExportReport]


def apply(
    recipe: PathLike,
    *,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    ray: str | None = None,
    max_memory: int | str | None = None,
    progress: Progress | None = None,
) -> list[ExportReport]:
    """Make a recipe's exports, in order. One that is up to date is skipped, and one that is outdated is replaced.

    Args:
        recipe: A TOML file. Its paths are relative to it.
        force: Write every output again, whatever stands there from an earlier export.
        dry_run, threads, ray, max_memory, progress: As for `export`.
    """
    steps = checked_steps(recipe, dry_run=dry_run, force=force, threads=threads, ray=ray, max_memory=max_memory)
    return [step(progress) for step in steps]


def checked_steps(recipe: PathLike, *, dry_run: bool, force: bool, **resources: Any) -> list[Step]:
    """Every export has had its dry run, so that a mistake in the last is found before the first is written.

    `resources` are keywords of `export`. One that is given goes before the recipe's.
    """

    def checked(label: str, arguments: dict[str, Any]) -> Step:
        with labelled_errors(label):
            destination = destination_for(arguments["out"], registry.exporter(arguments["target"]).suffix)
            if not dry_run:
                destination.recover()
            replace = force or destination.holds_whole_export()
            arguments |= {"force": replace, "skip_unchanged": not force}
            arguments |= {name: value for name, value in resources.items() if value is not None}
            planned = export(**arguments, dry_run=True)
        verifies = arguments.get("verify") or not {"max_kl", "verify_text"}.isdisjoint(arguments)

        def step(progress: Progress | None) -> ExportReport:
            with labelled_errors(label):
                if dry_run or (planned.status == "skipped" and not verifies):
                    return planned
                return export(**arguments, progress=progress)

        return step

    return [checked(label, arguments) for label, arguments in read_recipe(Path(recipe)).items()]

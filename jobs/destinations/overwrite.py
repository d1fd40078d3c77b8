"""What an export may replace, on any storage: an earlier export, with --force, and nothing else."""

from __future__ import annotations

import fnmatch

from ...common.errors import InputError, listing
from ...runtime_formats.manifest import FOLDER_MANIFEST, Manifest, manifest_name, parse_manifest
from ...runtime_formats.plan import Plan
from ...runtime_formats.text import read_fields
from ...storage.location import Location

STAGING = ".weightcast-partial"
CLUTTER = {STAGING, "lost+found", ".DS_Store", "Thumbs.db", "desktop.ini"}
"""What a folder may hold and still count as empty."""


def manifest_at(output: Location, single_file: bool) -> Manifest | None:
    """The manifest of an earlier export, if it can be read."""
    return _readable((output.parent if single_file else output) / manifest_name(output.name, single_file))


def whole_export(output: Location, single_file: bool) -> Manifest | None:
    """The manifest of an earlier export, if each of its files is there with the right size."""
    manifest, folder = manifest_at(output, single_file), output.parent if single_file else output
    files = [(folder / record.name, record.size) for record in manifest.files] if manifest else []
    return manifest if all(file.is_file() and file.open().size == size for file, size in files) else None


def files_to_replace(output: Location, single_file: bool, plan: Plan, force: bool) -> list[str]:
    """The files that must go for `plan` to stand at `output`, the entry file and the manifest first."""
    if output.is_dir() if single_file else output.is_file():
        wanted = "a file: give its name" if single_file else "a folder"
        raise InputError(f"{output} is a {'folder' if single_file else 'file'}, but this target writes {wanted}.")
    folder = output.parent if single_file else output
    present = set(folder.names()) - CLUTTER
    own_manifest = manifest_name(output.name, single_file)
    manifest = manifest_at(output, single_file)
    recorded = [record.name for record in manifest.files] if manifest else []
    earlier = [*recorded[:1], own_manifest, *recorded[1:]] if manifest else []
    claimed = sorted(name for name in present if any(fnmatch.fnmatchcase(name, glob) for glob in plan.claims))
    if spoiled := sorted(name for name in present if any(fnmatch.fnmatchcase(name, glob) for glob in plan.spoils)):
        raise InputError(
            f"Whatever loads {listing(spoiled)} in {folder} would load the files of {output.name} with them. "
            "Choose a name that does not extend theirs, or another folder."
        )
    in_the_way = present & {own_manifest, *(file.name for file in plan.files)} if single_file else present
    foreign = in_the_way.difference(earlier, claimed) | (_of_neighbours(folder, present - {own_manifest}, claimed))
    if foreign:
        raise InputError(
            f"{folder} holds {listing(sorted(foreign))}, which no earlier export to {output} wrote. "
            "Not even --force replaces such files: choose another output, or move them away."
        )
    replaced = [name for name in dict.fromkeys([*earlier, *claimed]) if name in present]
    if replaced and not force:
        if output.name in replaced or not single_file:
            raise InputError(f"{output} already holds an export. Add --force to replace it.")
        raise InputError(
            f"{listing(replaced)} in {folder} would be mixed up with the new {output.name}. "
            "Add --force to replace them as one set, or choose another name."
        )
    return replaced


def overlaps_source(culprit: object, relation: str) -> InputError:
    return InputError(f"{culprit} {relation} the source, which is never written to. Choose another output.")


def _of_neighbours(folder: Location, present: set[str], names: list[str]) -> set[str]:
    """Those of `names` that belong to another export in the folder."""
    manifests = (_readable(folder / name) for name in present if names and name.endswith(FOLDER_MANIFEST))
    return {record.name for manifest in manifests if manifest for record in manifest.files}.intersection(names)


def _readable(file: Location) -> Manifest | None:
    try:
        return parse_manifest(read_fields(file)) if file.is_file() else None
    except InputError:
        return None

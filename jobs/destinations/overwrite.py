"""What an export may replace, on any storage: an earlier export, with --force, and nothing else."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from ...common.errors import InputError, listing
from ...runtime_formats.manifest import FOLDER_MANIFEST, Manifest, manifest_name, parse_manifest
from ...runtime_formats.plan import Plan
from ...runtime_formats.text import read_fields
from ...storage.location import Location

STAGING = ".weightcast-partial"
CLUTTER = {STAGING, "lost+found", ".DS_Store", "Thumbs.db", "desktop.ini"}
"""What a folder may hold and still count as empty. It is left where it is."""
_FIRST_PART = re.compile(r"-00001-of-\d{5}(?=\.\w+$)")
"""What a single file's name gains when the model is split."""


def manifest_at(output: Location, single_file: bool) -> Manifest | None:
    """The manifest of an earlier export, if it can be read. A copy of another file's says nothing about this one."""
    manifest = _readable((output.parent if single_file else output) / manifest_name(output.name, single_file))
    if single_file and manifest and output.name not in (record.name for record in manifest.files):
        return None
    return manifest


def namesakes(output: Location, single_file: bool) -> list[Location]:
    """The earlier exports to the same output that were split otherwise, and so have another entry file."""
    if not single_file:
        return []
    unsplit = _FIRST_PART.sub("", output.name)
    names = (name.removesuffix(f".{FOLDER_MANIFEST}") for name in output.parent.names())
    others = {name for name in names if name != output.name and _FIRST_PART.sub("", name) == unsplit}
    return [output.parent / name for name in sorted(others) if manifest_at(output.parent / name, single_file)]


def _files_of(output: Location, single_file: bool) -> list[str]:
    """Those of an earlier export, the entry file and the manifest first."""
    manifest = manifest_at(output, single_file)
    if manifest is None:
        return []
    recorded = [record.name for record in manifest.files]
    return [*recorded[:1], manifest_name(output.name, single_file), *recorded[1:]]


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
    own_manifest = manifest_name(output.name, single_file)
    earlier = [name for each in (output, *namesakes(output, single_file)) for name in _files_of(each, single_file)]
    written = {own_manifest, *(file.name for file in plan.files)}
    subfolders = {parent.as_posix() for name in (*earlier, *written) for parent in PurePosixPath(name).parents}
    present = set(_entries(folder, subfolders))
    if spoiled := _matching(present, plan.spoils):
        raise InputError(
            f"Whatever loads {listing(spoiled)} in {folder} would load the files of {output.name} with them. "
            "Choose a name that does not extend theirs, or another folder."
        )
    replaced = [name for name in dict.fromkeys(earlier) if name in present and not (folder / name).is_dir()]
    others = present.difference(replaced)
    if foreign := sorted(others & written if single_file else others):
        raise InputError(
            f"{folder} holds {listing(foreign)}, which no earlier export to {output} wrote. "
            "Not even --force replaces such files: choose another output, or move them away."
        )
    if mixed := _matching(others, plan.claims):
        raise InputError(
            f"Whatever loads {output.name} would mix in {listing(mixed)} in {folder}, which no earlier export to it "
            "wrote. Not even --force replaces such files: choose another name, or move them away."
        )
    if replaced and not force:
        raise InputError(f"{output} already holds an export. Add --force to replace it.")
    return replaced


def _entries(folder: Location, subfolders: Collection[str], prefix: str = "") -> Iterator[str]:
    """The names in a folder, with those of `subfolders` opened. A link is not: it leads to someone else's files."""
    for name in set(folder.names()) - CLUTTER:
        if prefix + name in subfolders and (child := folder / name).is_dir() and not os.path.islink(child.address):
            yield from _entries(child, subfolders, f"{prefix}{name}/")
        else:
            yield prefix + name


def _matching(names: Collection[str], globs: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatch.fnmatchcase(name, glob) for glob in globs))


def overlaps_source(culprit: object, relation: str) -> InputError:
    return InputError(f"{culprit} {relation} the source, which is never written to. Choose another output.")


def _readable(file: Location) -> Manifest | None:
    try:
        return parse_manifest(read_fields(file)) if file.is_file() else None
    except InputError:
        return None

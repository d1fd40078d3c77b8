"""Symbolic links that lead out of a model's folder. A downloaded repository may hold one to any file of its user."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from .local import LocalLocation
from .location import Location

_ANNEX = (".git", "annex", "objects")


def real_folders(files: Iterable[str]) -> set[Path]:
    """The folders in which these local files really lie."""
    return {Path(os.path.realpath(file)).parent for file in files}


def foreign_target(folder: Location, path: str, homes: set[Path]) -> Path | None:
    """Where the file at `path` really lies, if that is no part of the model.

    Parts of the model are the folder itself, git-annex's and the hub cache's stores for it, and `homes`, where the
    links of its weights lead. A hidden file is never one.
    """
    file = folder / path
    if not isinstance(file, LocalLocation):
        return None
    depth = len(PurePosixPath(path).parts)
    root = Path(os.path.realpath(Path(file.address).parents[depth - 1]))
    target = Path(os.path.realpath(file.address))
    if target == root / path:
        return None
    if target.is_relative_to(root):
        parts = target.relative_to(root).parts
        is_own = parts[: len(_ANNEX)] == _ANNEX or not any(part.startswith(".") for part in parts)
    else:
        homes = homes | _hub_blobs(root)
        is_beside_weights = target.parent in homes and not target.name.startswith(".")
        is_own = is_beside_weights or any(target == home / path for home in homes)
    return None if is_own else target


def _hub_blobs(folder: Path) -> set[Path]:
    """The cache links each file of `models--NAME/snapshots/COMMIT` to one in `models--NAME/blobs`."""
    return {above.parent / "blobs" for above in folder.parents if above.name == "snapshots"}

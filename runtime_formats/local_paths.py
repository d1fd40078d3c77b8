"""Local paths as a published file may hold them: never absolute, and without the user's name."""

from __future__ import annotations

import getpass
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from ..storage.location import Location
from .text import json_bytes

_USER = "$USER"
_BEFORE_A_PATH = r"(?<![^\s'\"(=`])"
_ABSOLUTE = re.compile(
    _BEFORE_A_PATH + r"(?:/[\w.@+-]+|[A-Za-z]:)(?:[/\\][^\s/\\'\"]+)*?[/\\]([^\s/\\'\"]+)(?![^\s'\"])"
)
_ABSOLUTE_VALUE = re.compile(rb':\s*"(/|\\|[A-Za-z]:)')
_NAMES_THE_MODEL = re.compile(r"\w*name_or_path")
_NAMES_A_FILE = re.compile(r"\w+_file|cache_dir")


class RecordedPaths:
    """The spelling of paths in the manifest of the export in `folder`.

    A path is relative to that folder, or to the working directory if the folder is not local. One that would lead into
    the user's home from outside starts with `~`, and the user's name anywhere else is `$USER`.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder.address
        self._is_remote = "://" in folder.address
        self._base = Path(os.path.realpath(os.curdir if self._is_remote else folder.address))
        self._home = Path(os.path.realpath(os.path.expanduser("~")))
        self._user = _USER
        with suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
            self._user = getpass.getuser()

    def recorded(self, address: str) -> str:
        if not os.path.isabs(address):
            return address
        path = Path(os.path.realpath(os.path.dirname(address)), os.path.basename(address))
        if self._is_at_home(path) and (self._is_remote or not self._is_at_home(self._base)):
            return self._without_user(f"~/{path.relative_to(self._home).as_posix()}")
        relative = path.name
        with suppress(ValueError):  # No path leads to another drive.
            relative = Path(os.path.relpath(path, self._base)).as_posix()
        if relative.partition("/")[0] not in (os.curdir, os.pardir):
            relative = f"./{relative}"  # It could pass for a hub id.
        return self._without_user(relative)

    def resolved(self, recorded: str) -> str:
        """The address that a recorded path stands for. Earlier releases recorded absolute ones."""
        if "://" in recorded or os.path.isabs(recorded):
            return recorded
        path = recorded.replace(_USER, self._user)
        if path.startswith("~/"):
            return os.path.normpath(self._home / path[2:])
        return os.path.normpath(self._base / path)

    def comparable(self, path: str) -> str:
        """One spelling for all that mean the same place. A remote export may have been made in any directory."""
        if self._is_remote and "://" not in path:
            return ""
        return self.recorded(self.resolved(path))

    def in_message(self, message: str, addresses: Iterable[str]) -> str:
        """Respell the paths at or near `addresses`, which may hold spaces, and cut any other to its last name."""
        known = (*map(Path, filter(os.path.isabs, (*addresses, self._folder))), self._base, self._home)
        places = {str(place) for path in known for place in (path, *path.parents) if place.name}
        longest_first = "|".join(map(re.escape, sorted(places, key=len, reverse=True))) or "(?!)"
        near = re.compile(rf"{_BEFORE_A_PATH}({longest_first})(?![\w-]|\.\w)([/\\][^\s'\"]*[^\s'\".,:;)])?")
        message = near.sub(lambda match: self.recorded(match[0]), message)
        message = _ABSOLUTE.sub(r"\1", message)
        return re.sub(r"\S*/\S*", lambda match: self._without_user(match[0]), message)

    def _is_at_home(self, path: Path) -> bool:
        return bool(self._home.name) and path.is_relative_to(self._home)

    def _without_user(self, path: str) -> str:
        return re.sub(rf"(?<![A-Za-z0-9]){re.escape(self._user)}(?![A-Za-z0-9])", _USER, path)


def without_local_paths(name: str, data: bytes) -> bytes:
    """A config file without the notes that transformers makes of where it was loaded from. Nothing reads them."""
    if name.endswith("config.json") and _ABSOLUTE_VALUE.search(data):
        with suppress(ValueError, RecursionError):
            stored = json.loads(data)
            if (cleaned := without_noted_paths(stored)) != stored:
                return json_bytes(cleaned)
    return data


def without_noted_paths(value: Any) -> Any:
    """The same for a parsed config. A model's path is cut to its name, and a file's is left out."""
    if not isinstance(value, dict):
        return value
    cleaned = {}
    for key, item in value.items():
        is_absolute = isinstance(item, str) and bool(PureWindowsPath(item).root)
        if is_absolute and _NAMES_THE_MODEL.fullmatch(key):
            cleaned[key] = PureWindowsPath(item).name
        elif not (is_absolute and _NAMES_A_FILE.fullmatch(key)):
            cleaned[key] = without_noted_paths(item)
    return cleaned

"""How a declaration names modules: plainly, by a glob, or by a regular expression behind `re:`, `+:` or `-:`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any

HOLDER = "language_model"
"""The module in which most models with vision or audio hold their language model."""
_REGEX_MARK = re.compile(r"^(re|[+-]):")
"""compressed-tensors' mark, and those of GPTQModel's `dynamic`."""
_PLAIN = re.compile(r"[\w.-]*")


def _matches_glob(pattern: str, module: str) -> bool:
    return fnmatch.fnmatchcase(module, pattern) or fnmatch.fnmatchcase(module, f"{pattern}.*")


def _matches_regex(pattern: str, module: str) -> bool:
    try:
        return re.match(_REGEX_MARK.sub("", pattern, count=1), module) is not None
    except re.error:
        return False


def without_holder(declaration: Any, holder: str, tensors: Iterable[str]) -> Any:
    """A declaration for a language model that was taken out of the module `holder`, such as `language_model`.

    `tensors` are its names now. Each entry names the same modules as before.
    """
    modules = sorted({name.rpartition(".")[0] for name in tensors})

    def renamed(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {new: renamed(inner) for key, inner in value.items() for new in _entries(key, holder, modules)}
        if isinstance(value, list):
            lists = (_entries(each, holder, modules) if isinstance(each, str) else [renamed(each)] for each in value)
            return [entry for entries in lists for entry in entries]
        return cut_holder(value, holder) if isinstance(value, str) else value

    return renamed(declaration)


def cut_holder(entry: str, holder: str) -> str:
    """A name or a pattern without that one step of its path."""
    return re.sub(rf"{holder}(\\\.|\.(?![*+]))", "", entry)


def _entries(entry: str, holder: str, modules: list[str]) -> list[str]:
    """What stands for one entry: itself with the holder cut out if that names the same modules, or else their names."""
    cut = cut_holder(entry, holder)
    if _PLAIN.fullmatch(entry) and not entry.endswith(holder):
        return [cut]
    mark = _REGEX_MARK.match(entry)
    matches = _matches_regex if mark or "\\" in entry else _matches_glob
    meant = [module for module in modules if any(matches(entry, name) for name in _names_within(holder, module))]
    if not meant:
        return [cut]
    for candidate in (cut, entry.replace(holder, "model")):
        if meant == [module for module in modules if matches(candidate, module)]:
            return [candidate]
    return [f"{mark[0]}({'|'.join(map(re.escape, meant))})$"] if mark else meant


def _names_within(holder: str, module: str) -> tuple[str, str]:
    """Declarations use either, whichever the tensors have: transformers renames the first to the second as it loads."""
    return f"{holder}.{module}", re.sub(r"^model\.", f"model.{holder}.", module)

"""The files that a model's configs and code name. The code is parsed, and never run."""

from __future__ import annotations

import ast
import json
import posixpath
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ...storage.location import Location
from .folder import files_below, visible_names
from .kinds import is_of_a_part, is_of_training

_NAMES_NO_FILE = re.compile(
    r"_?name_or_path|(\w+_)?(train|dataset)\w*|added_tokens_decoder|id2label|model_type|(torch_)?dtype"
)
"""Keys that say where a model came from or what kind it is, or that hold its tokens and labels."""
_CLASS = re.compile(r"(?:.*--)?([\w.-]+)\.[A-Z]\w*")
"""`module.Class`, perhaps after the name of a repository."""
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".npy", ".npz", ".onnx")
_MOST_LEVELS = 4


def can_name_files(path: str) -> bool:
    return path.endswith(("config.json", "modules.json", ".index.json", "speaker_embeddings_path.json", ".py"))


def named_files(folder: Location, naming: Mapping[str, bytes]) -> list[str]:
    """The paths of the files that the configs in `naming` name, of those that these name in turn, and so on."""
    found: dict[str, None] = {}
    waiting = list(naming.items())
    while waiting:
        for path in _named_by(folder, *waiting.pop()):
            if path in found or path in naming or is_of_training(path):
                continue
            found[path] = None
            if can_name_files(path):
                waiting.append((path, (folder / path).read_bytes()))
    return list(found)


def _named_by(folder: Location, path: str, data: bytes) -> Iterator[str]:
    home = posixpath.dirname(path)
    if path.endswith(".py"):
        texts, modules = _of_code(data, home)
    else:
        texts = set(_strings(_parsed(data)))
        modules = {match[1].replace(".", "/") for text in texts if (match := _CLASS.fullmatch(text))}
        modules |= {posixpath.join(home, module) for module in modules}
    for module in sorted(modules):
        yield from _files_of_module(folder, module)
    words = {word for text in texts if "\n" not in text for word in _words_of(text)}
    if path.endswith(".py"):  # Code often adds the suffix to the name of a part.
        words |= {word + suffix for word in words - {"model"} for suffix in _WEIGHT_SUFFIXES}
    for start in dict.fromkeys(["", home]):
        yield from _mentioned(folder, start, words, _MOST_LEVELS)


def _words_of(text: str) -> list[str]:
    """A relative path names each folder on its way. Of any other path, only the last name can be the model's."""
    parts = text.split("/")
    is_absolute = text.startswith("/") and len(parts) > 3
    return parts[-1:] if is_absolute or "://" in text else parts


def _mentioned(folder: Location, start: str, words: set[str], levels: int) -> Iterator[str]:
    """Of a folder that is named, the files that are named too, and those that a model's part is loaded from."""
    place = folder / start if start else folder
    for name in visible_names(place):
        path = posixpath.join(start, name)
        if name not in words:
            continue
        if (folder / path).is_file():
            yield path
        elif levels and not is_of_training(path):
            yield from (f"{path}/{each}" for each in files_below(folder / path) if is_of_a_part(each))
            yield from _mentioned(folder, path, words, levels - 1)


def _files_of_module(folder: Location, module: str) -> Iterator[str]:
    """Its own file, and the `__init__.py` of each package that importing it enters."""
    place, path = folder, ""
    for part in filter(None, module.split("/")):
        names = visible_names(place)
        if f"{part}.py" in names:
            yield f"{path}{part}.py"
        if part not in names:
            return
        place, path = place / part, f"{path}{part}/"
        if "__init__.py" in place.names():
            yield f"{path}__init__.py"


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):  # No consumer gets a name out of it either.
        return None


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += (each for key, each in value.items() if not _NAMES_NO_FILE.fullmatch(key))


def _of_code(data: bytes, home: str) -> tuple[set[str], set[str]]:
    """The string constants of a Python file in the folder `home`, and the paths of the modules that it imports."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(data)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # It may be written for a later Python.
        words = set(re.findall(r"[\w./-]+", data.decode(errors="replace")))
        return words, {posixpath.join(home, word.strip(".").replace(".", "/")) for word in words}
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return texts, {module for node in nodes for module in _imported(node, home)}


def _imported(node: ast.AST, home: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name.replace(".", "/") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        packages = home.split("/") if home and node.level else []
        packages = packages[: len(packages) + 1 - node.level]
        yield from ("/".join([*packages, *(node.module or "").split("."), alias.name]) for alias in node.names)

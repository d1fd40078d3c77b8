"""The files that transformers and sentence-transformers open in a folder, found by following what its configs name.

The exporter has a wider rule for what travels. This one shares nothing with it, so that a gap in that rule shows.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ..common.errors import InputError
from ..runtime_formats.text import read_as_utf8
from ..storage.location import Location

_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_WITH_CLASSES = ("config.json", "tokenizer_config.json", *_PROCESSORS)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import\b", re.MULTILINE)
_MODULE_FILES = ("config.json", "model.safetensors")


def loaded_files(export: Location, source: Location) -> list[str]:
    """The paths of the source's files that would be looked for in the export."""
    names = [*_PROCESSORS, "modules.json", *_embedding_modules(source), *_code(export, source)]
    return [name for name in names if (source / name).is_file()]


def _embedding_modules(source: Location) -> Iterator[str]:
    modules = _json(source / "modules.json")
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and re.fullmatch(r"\w+", str(module.get("path") or "")):
            yield from (f"{module['path']}/{name}" for name in _MODULE_FILES)


def _code(export: Location, source: Location) -> list[str]:
    """The module of each class in an `auto_map` of the export, and the modules beside it that those import."""
    configs = (_json(export / name) for name in _WITH_CLASSES)
    classes = json.dumps([config.get("auto_map") for config in configs if isinstance(config, dict)])
    found = list(dict.fromkeys(f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', classes)))
    for name in found:  # It grows meanwhile.
        if (source / name).is_file():
            code = (source / name).read_bytes().decode(errors="replace")
            found += {f"{module}.py" for module in _RELATIVE_IMPORT.findall(code)}.difference(found)
    return found


def _json(file: Location) -> Any:
    """None if it is missing or damaged, which other checks report."""
    try:
        return json.loads(read_as_utf8(file)) if file.is_file() else None
    except (InputError, ValueError, RecursionError):
        return None

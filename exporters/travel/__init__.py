"""What travels with a model, by one rule for every family and every target that writes a folder.

What a consumer loads travels, with what the configs or the code name, and the licences. The rest is listed, for
--include. Links out of the source are not followed.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from ...canonical.model import Model
from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...runtime_formats.manifest import FOLDER_MANIFEST
from ...runtime_formats.plan import OutputFile, Plan
from ...runtime_formats.text import read_as_utf8
from ...storage.location import Location
from ...storage.resolve import locate
from ...tensors.tensor import Tensor
from .folder import copy_of, files_below, visible_names
from .include import included
from .kinds import is_licence, is_loaded_as_weights, is_tokenizer_file
from .links import Links
from .named import named_files
from .needed import has_other_tokenizer, tokenizer_files

_TOKENIZER_CONFIG = "tokenizer_config.json"
_MOST_LISTED = 12


def copies(folder: Location, paths: Iterable[str]) -> dict[str, bytes | Tensor]:
    """The contents of files. transformers reads a config only as plain UTF-8, whatever an editor saved it as."""
    found: dict[str, bytes | Tensor] = {}
    for path in paths:
        if path.endswith(("config.json", "modules.json", ".jinja")):
            found[path] = read_as_utf8(folder / path)
        else:
            found[path] = copy_of(folder, path)
    return found


def with_source_files(plan: Plan, model: Model, include: Sequence[str]) -> Plan:
    """The plan of a folder, with all that its tokenizer needs, the source's licences, and what `include` matches."""
    plan = _with_files(plan, _named_by_tokenizer(plan, model))
    folder = model.folder
    if folder is None:
        if include:
            raise InputError("--include copies files from the source's folder, and this source has none.")
        return _with_code_warning(plan)
    if "generation_config.json" in _names(plan):  # The target keeps Hugging Face's files about text.
        plan = _with_files(plan, copies(folder, tokenizer_files(model)))
    links, written = Links(model, folder, include), _names(plan)
    links.refuse(path for path in written if _comes_from_folder(path, model))
    licences = files_below(folder, filter(is_licence, visible_names(folder)))
    wanted = [*licences, *included(folder, include, written)]
    plan = _with_code_warning(plan)
    plan = _with_files(plan, {path: copy_of(folder, path) for path in wanted if not links.target_of(path)})
    return replace(plan, notes=[*plan.notes, *_left_behind(model, _names(plan), links)])


def _names(plan: Plan) -> list[str]:
    return [file.name for file in plan.files]


def _with_files(plan: Plan, files: dict[str, bytes | Tensor]) -> Plan:
    """A file that the export writes itself is not replaced."""
    written = {FOLDER_MANIFEST, *_names(plan)}
    more = [OutputFile(path, [data]) for path, data in files.items() if path not in written]
    return replace(plan, files=[*plan.files, *more])


def _named_by_tokenizer(plan: Plan, model: Model) -> dict[str, bytes | Tensor]:
    """A tokenizer's own code, and the files that this reads. They lie beside the vocabulary, wherever that is."""
    config = next((file.segments[0] for file in plan.files if file.name == _TOKENIZER_CONFIG), None)
    if not model.tokenizer or not isinstance(config, bytes) or not json.loads(config).get("auto_map"):
        return {}
    home = model.folder
    if home is None or has_other_tokenizer(model):
        try:
            home = locate(model.tokenizer.origin, stream=True).folder
        except InputError:  # It is an object in memory.
            return {}
    named = named_files(home, {_TOKENIZER_CONFIG: config})
    paths = [path for path in named if path != "config.json" and not is_loaded_as_weights(path)]
    if home is not model.folder:
        Links(model, home, None).refuse(paths)
    return copies(home, paths)


def _comes_from_folder(path: str, model: Model) -> bool:
    """Whether a written file has the contents of its namesake in the source's folder."""
    if is_loaded_as_weights(path) or path == "config.json" or not (model.folder / path).is_file():
        return False
    return not (is_tokenizer_file(path) and has_other_tokenizer(model))


def _with_code_warning(plan: Plan) -> Plan:
    code = [name for name in _names(plan) if name.endswith(".py")]
    message = (
        f"The model's own code is copied, and was not run or checked: {listing(code)}. "
        "A consumer runs it under trust_remote_code, so read it first."
    )
    return replace(plan, warnings=[*plan.warnings, Coded("own-code-copied", message)]) if code else plan


def _left_behind(model: Model, written: Collection[str], links: Links) -> Iterator[str]:
    """The names in the source's folder of which nothing was written, apart from what was read as the model."""
    folder = model.folder
    if model.origin.source != folder.address and not model.checkpoint:  # One file among others that are not its own.
        return
    taken = {FOLDER_MANIFEST, "config.json", *(path.partition("/")[0] for path in written)}
    taken.update(model.checkpoint.weight_files if model.checkpoint else ())
    left = []
    for name in visible_names(folder):
        was_read = not model.checkpoint and (folder / name).address in folder.opened
        if name not in taken and not was_read:
            left.append(f"{name} (a link out of the model)" if links.target_of(name) else name)
    if left:
        yield f"These are not copied: {listing(left, _MOST_LISTED)}. --include NAME adds one."

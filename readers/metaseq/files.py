"""The files of a metaseq checkpoint: one for each tensor-parallel part and, before resharding, each FSDP shard."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ...common import limits
from ...common.errors import InputError, listing
from ...runtime_formats.file_sets import require_files
from ...runtime_formats.torch.reader import Record, read_torch, state_dict
from ...storage.location import Location
from ...tensors.tensor import Tensor

_FILE = re.compile(r"(?P<stem>.+?)(-model_part-(?P<part>\d{1,3}))?(-shard(?P<shard>\d{1,4}))?\.pt")
_UNNUMBERED = re.compile(r"reshard.*|restored|.*consolidated")


def is_checkpoint_file(name: str) -> bool:
    match = _FILE.fullmatch(name)
    return bool(match and (match["part"] or match["shard"] or _UNNUMBERED.fullmatch(match["stem"])))


@dataclass(frozen=True)
class FileSet:
    folder: Location
    pattern: str
    """A file's name, with {part} and {shard} where it has those numbers."""
    parts: int
    shards: int
    """Both as far as the names in the folder tell."""

    def file(self, part: int, shard: int) -> Location:
        return self.folder / self.pattern.format(part=part, shard=shard)

    def require(self, parts: int, shards: int) -> None:
        """Refuse, with a list of what is missing, unless there are files for so many parts and shards."""
        parts, shards = max(parts, self.parts), max(shards, self.shards)
        names = (self.pattern.format(part=part, shard=shard) for part in range(parts) for shard in range(shards))
        numbered = all(total == 1 or key in self.pattern for key, total in (("{part}", parts), ("{shard}", shards)))
        if not numbered or parts * shards > limits.RANKS:
            raise InputError(
                f"{self.file(0, 0)} holds only one of {parts * shards:,} pieces of its model. "
                "Put all of them in its folder, under the names that metaseq gave them."
            )
        require_files(self.folder, names)


def find_files(source: Location) -> FileSet:
    """The checkpoint that `source` is a file of, or the only one in that folder."""
    found: dict[str, list[re.Match[str]]] = {}
    for name in filter(is_checkpoint_file, source.folder.names()):
        if match := _FILE.fullmatch(name):
            found.setdefault(_pattern(match), []).append(match)
    if source.is_file():
        found = {key: group for key, group in found.items() if any(match[0] == source.name for match in group)}
    if len(found) != 1:
        firsts = (group[0][0] for group in found.values())
        raise InputError(f"{source} holds several checkpoints: {listing(firsts)}. Give one of those files as SOURCE.")
    ((pattern, group),) = found.items()
    parts, shards = (1 + max(int(match[key] or 0) for match in group) for key in ("part", "shard"))
    return FileSet(source.folder, pattern, parts, shards)


def _pattern(match: re.Match[str]) -> str:
    stem = match["stem"].replace("{", "{{").replace("}", "}}")
    return f"{stem}{'-model_part-{part}' * bool(match['part'])}{'-shard{shard}' * bool(match['shard'])}.pt"


class Checkpoint:
    """What one file holds, less its optimizer and training state."""

    def __init__(self, file: Location) -> None:
        self.name = str(file)
        tree = read_torch(file)
        self.tensors: dict[str, Tensor] = state_dict(tree, self.name)
        self.metadata = _mapping(tree.get("shard_metadata")).get("param_metadata")
        cfg = _mapping(tree.get("cfg"))
        sections = _mapping(tree.get("args")), _mapping(cfg.get("common")), _mapping(cfg.get("model"))
        stated = (item for section in sections for item in section.items())
        self.settings = {key: value for key, value in stated if isinstance(value, str | int | float)}


def _mapping(value: Any) -> dict[Any, Any]:
    """The entries of a dict, an argparse.Namespace or an omegaconf container."""
    if isinstance(value, Record):
        value = value.state
        if isinstance(value, dict) and "_content" in value:
            value = value["_content"]
    return {key: _unboxed(item) for key, item in value.items()} if isinstance(value, dict) else {}


def _unboxed(value: Any) -> Any:
    boxed = isinstance(value, Record) and isinstance(value.state, dict) and "_val" in value.state
    return value.state["_val"] if boxed else value

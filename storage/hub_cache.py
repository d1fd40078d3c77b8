"""huggingface_hub's cache. It holds only the files that were asked for, so it cannot say which others exist."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

OPTIONAL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
"""A model loads without these, but as another model."""
_SELF_CONTAINED = (".gguf", ".yalm")


class HubCache:
    def __init__(self, repo: str) -> None:
        self.folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str:
        with suppress(OSError):
            return (self.folder / "refs" / revision).read_text().strip()
        return revision

    def sizes(self, commit: str) -> dict[str, int]:
        """Of the files that are here."""
        folder = self.snapshot(commit)
        files = filter(Path.is_file, folder.rglob("*"))
        return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}

    def listing(self, commit: str) -> dict[str, int | None] | None:
        """The sizes of all the commit's files, if we or the client's `snapshot_download` noted them."""
        for folder in ("weightcast", "trees"):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                files = json.loads((self.folder / folder / f"{commit}.json").read_bytes())["files"]
                return {name: file["size"] for name, file in files.items()}
        return None

    def unknown(self, commit: str, path: str) -> list[str]:
        """The optional files of the model at `path` that are neither here nor noted by the client as absent."""
        is_file = (self.snapshot(commit) / path).is_file()
        if is_file and path.endswith(_SELF_CONTAINED):
            return []
        folder = posixpath.dirname(path) if is_file else path
        here, absent = self.snapshot(commit) / folder, self.folder / ".no_exist" / commit / folder
        names = list(OPTIONAL_FILES)
        with suppress(OSError):
            if re.search(rb'"(vision|audio)_config"', (here / "config.json").read_bytes()):
                names.append("preprocessor_config.json")
        return [name for name in names if not (here / name).exists() and not (absent / name).exists()]

    def note(self, revision: str, commit: str, sizes: Mapping[str, int | None]) -> None:
        """What a later job needs if it cannot reach the hub. The client notes only revisions that it resolves."""
        listing = {"files": {name: {"size": size} for name, size in sizes.items()}}
        notes = {self.folder / "weightcast" / f"{commit}.json": json.dumps(listing)}
        if revision != commit:
            notes[self.folder / "refs" / revision] = commit
        for file, text in notes.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            if not file.exists() or file.read_text() != text:
                file.write_text(text)

"""A tokenizer that the caller holds in memory. It is never changed."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...canonical.tokenizer import Tokenizer
from ...common.errors import InputError
from ...storage.local import LocalLocation
from .find import find_tokenizer


def from_object(tokenizer: Any) -> Tokenizer:
    """A snapshot of a transformers tokenizer, a `tokenizers.Tokenizer` or a `SentencePieceProcessor`."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    origin = f"the {type(tokenizer).__name__} object"
    import tempfile

    with tempfile.TemporaryDirectory(prefix="weightcast-") as folder:
        _save(tokenizer, Path(folder))
        if (saved := find_tokenizer(LocalLocation(folder))) is None:
            raise InputError(
                f"Cannot read what {origin} saves. Pass a fast tokenizer, or the path of a tokenizer.json."
            )
        text, files = saved.json(), saved.files()
        settings = replace(saved.settings, roles=saved.roles, adds_bos=saved.adds_bos)
    return Tokenizer("object", origin, lambda: json.loads(text), lambda: settings, lambda: files)


def _save(tokenizer: Any, folder: Path) -> None:
    """Each library knows best how to write its own, and then the readers of files apply."""
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
    elif hasattr(tokenizer, "to_str"):
        (folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    elif hasattr(tokenizer, "serialized_model_proto"):
        (folder / "tokenizer.model").write_bytes(tokenizer.serialized_model_proto())
    else:
        raise InputError(
            f"A {type(tokenizer).__name__} is not a tokenizer that weightcast knows. "
            "Pass a path, a transformers tokenizer, a tokenizers.Tokenizer or a SentencePieceProcessor."
        )

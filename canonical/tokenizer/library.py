"""The `tokenizers` library, before and after its release 1.0. It is imported only when a text is encoded."""

from __future__ import annotations

from typing import Any


def version() -> str:
    import tokenizers

    return str(tokenizers.__version__)


def load(data: bytes) -> Any:
    """The `tokenizers.Tokenizer` of a tokenizer.json, without truncation or padding."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(data.decode())
    if hasattr(backend, "compile"):
        backend.truncation = backend.padding = None
    else:
        backend.no_truncation()
        backend.no_padding()
    return backend


def compiled(backend: Any) -> Any:
    """From 1.0 on, only a compiled tokenizer encodes."""
    return backend.compile() if hasattr(backend, "compile") else backend

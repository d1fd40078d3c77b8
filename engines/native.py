"""The C++ engine, which maps a .yalm file and brings its own tokenizer."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..common.errors import InputError
from ..tensors.kernels import load_extension
from .session import Floats

_extension = load_extension("._engine", __package__)


def available_kernels() -> list[str]:
    """The code paths that this processor can run, fastest first. Empty if the engine was not built."""
    return str(_extension.kernels()).split() if _extension else []


class NativeSession:
    """A `Session`. By default it takes every available processor, the model's context and the fastest kernels."""

    def __init__(
        self, path: str | os.PathLike[str], threads: int | None = None, context: int | None = None, kernels: str = ""
    ) -> None:
        if _extension is None:
            raise InputError("The C++ engine was not built. Install a C++20 compiler, then install weightcast again.")
        self._lock = threading.Lock()  # The engine runs without the GIL.
        self._handle = self._call("open", os.fsencode(path), threads or 0, context or 0, kernels)
        vocab_size, context_size, stop_ids, caveat = self._call("describe", self._handle)
        self.vocab_size: int = vocab_size
        self.context: int = context_size
        self.stop_ids = _unpack(stop_ids)
        self.tokenizer_caveat: str = caveat
        """Why `encode` goes by longest match. Empty if its ids are exact."""

    @property
    def cache_bytes(self) -> int:
        """What it has allocated so far for keys, values and recurrent states. docs/reference/engine.md has the rule."""
        return int(self._call("cache_bytes", self._handle))

    def feed(self, ids: Sequence[int], all_logits: bool = False) -> Floats:
        packed = np.clip(np.asarray(ids, np.int64), -1, 2**31 - 1).astype(np.int32).tobytes()
        logits = self._call("feed", self._handle, packed, all_logits)
        return np.frombuffer(logits, np.float32).reshape(-1, self.vocab_size)

    def reset(self) -> None:
        self._call("truncate", self._handle, 0)

    def encode(self, text: str, plain_prompt: bool = True) -> list[int]:
        """A plain prompt gets the BOS token if the model wants one. Text from a chat template has its own."""
        return _unpack(self._call("encode", self._handle, text.encode(errors="surrogatepass"), plain_prompt))

    def token_bytes(self, id: int) -> bytes:
        """What a token prints as: part of a character sometimes, and nothing if it is special."""
        return bytes(self._call("token_bytes", self._handle, id))

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            with self._lock:
                return getattr(_extension, function)(*arguments)
        except ValueError as error:
            raise InputError(f"{error}.") from None


def _unpack(ids: bytes) -> list[int]:
    return list(memoryview(ids).cast("i"))

"""An exported ONNX folder, run by onnxruntime on the CPU."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from ..common.errors import InputError, import_extra
from ..runtime_formats.onnx import GRAPH_FILE
from ..tensors.dtypes import F16, F32, Array
from .session import Floats

_TOKENS_AT_ONCE = 256
"""The graph returns logits for every token that it is given."""


class OnnxSession:
    def __init__(self, folder: str | os.PathLike[str], threads: int | None = None) -> None:
        runtime = _onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 4  # Its errors come as exceptions too.
        self._path = Path(folder, GRAPH_FILE)
        with self._reporting(), _named_in_utf8(self._path) as path:
            self._session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        metadata = self._session.get_modelmeta().custom_metadata_map
        if "context_length" not in metadata:
            raise InputError(f"{self._path} was not written by weightcast. Make one with weightcast export onnx.")
        self.context = int(metadata["context_length"])
        self._rope_switches = [int(length) for length in metadata.get("rope_switch_lengths", "").split()]
        self._vocabulary = self._session.get_outputs()[0].shape[-1]
        self.reset()

    def reset(self) -> None:
        self._ids: list[int] = []
        self._cache: dict[str, Array] = {
            past.name: np.empty((1, past.shape[1], 0, past.shape[3]), F16 if "float16" in past.type else F32)
            for past in self._session.get_inputs()
            if past.name.startswith("past_key_values.")
        }

    def feed(self, ids: Sequence[int], all_logits: bool = False) -> Floats:
        ids, wanted = list(ids), len(ids) if all_logits else 1
        self._check(ids)
        first = _TOKENS_AT_ONCE
        if crossed := [length for length in self._rope_switches if 0 <= length - len(self._ids) < len(ids)]:
            # LongRoPE changes its factors for the whole sequence, and the graph sees that only in a step that crosses.
            ids, first = self._ids + ids, max(crossed) + 1
            self.reset()
        steps = [ids[:first], *(ids[at : at + _TOKENS_AT_ONCE] for at in range(first, len(ids), _TOKENS_AT_ONCE))]
        return np.concatenate([self._step(step)[-wanted:].astype(F32) for step in steps])[-wanted:]

    def _check(self, ids: list[int]) -> None:
        if not ids or not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise InputError(f"A prompt needs at least one token, and ids below {self._vocabulary:,}.")
        if len(self._ids) + len(ids) > self.context:
            raise InputError(f"The model has positions for {self.context:,} tokens and no more. Use a shorter text.")

    def _step(self, ids: list[int]) -> Array:
        total = len(self._ids) + len(ids)
        inputs = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(len(self._ids), total, dtype=np.int64)[None],
        }
        with self._reporting():
            logits, *present = self._session.run(None, inputs | self._cache)
        self._cache = dict(zip(self._cache, present, strict=True))
        self._ids += ids
        return np.asarray(logits[0])

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's exceptions have no base class of their own.
            raise InputError(f"onnxruntime cannot run {self._path}: {error}") from error


@contextmanager
def _named_in_utf8(file: Path) -> Iterator[Path]:
    """onnxruntime takes no other name, so the folder is lent one."""
    if not any("\ud800" <= letter <= "\udfff" for letter in str(file.absolute())):
        yield file
        return
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "model").symlink_to(file.parent.absolute())
        yield Path(temporary, "model", file.name)


def _onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    if sys.version_info < (3, 11):
        raise InputError("Running an ONNX export needs onnxruntime 1.27, and so Python 3.11 or later.")
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    if [int(part) for part in runtime.__version__.split(".")[:2]] < [1, 27]:
        raise InputError(
            f"onnxruntime {runtime.__version__} computes masked attention wrongly: run pip install 'onnxruntime>=1.27'."
        )
    return runtime

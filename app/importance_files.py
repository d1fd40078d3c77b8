"""`--imatrix` and `--save-imatrix`: llama.cpp's importance matrix as an input and as a second output of an export."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from ..canonical.model import DecoderModel, Model
from ..common.coded import Coded
from ..common.errors import InputError, listing
from ..exporters.gguf.importance import entries_for, match_entries
from ..jobs.destinations import destination_for
from ..jobs.destinations.base import Destination
from ..jobs.pieces import Schedule
from ..jobs.writer import write
from ..quantization.statistics import Importance, Measurements
from ..runtime_formats.checksums import sha256_of
from ..runtime_formats.gguf.imatrix import imatrix_file, read_imatrix
from ..runtime_formats.local_paths import RecordedPaths
from ..runtime_formats.manifest import Manifest
from ..runtime_formats.plan import Plan
from ..storage.resolve import locate


class Supplied(NamedTuple):
    model: Model
    sha256: str
    warnings: list[str]


def with_imatrix(model: Model, address: str) -> Supplied:
    """The model, with the file's importance as its measurements."""
    file = locate(address)
    if not file.is_file():
        raise InputError(f"--imatrix {address} is not a file. Give one that llama-imatrix or --save-imatrix wrote.")
    importance, missing = match_entries(read_imatrix(file), model, f"--imatrix {address}")
    measurements = Measurements(importance=importance.get)
    model = replace(model, quantization=replace(model.quantization, measurements=measurements))
    warnings: list[str] = []
    if missing:
        names = listing(dict.fromkeys(missing), 3)
        message = f"--imatrix {address} has nothing for {names}, so those are rounded without data."
        warnings.append(Coded("imatrix-incomplete", message))
    return Supplied(model, sha256_of(file.open()), warnings)


class SavedImatrix:
    """The file of `--save-imatrix`. It is an export of its own, and is published and replaced as any other."""

    def __init__(self, address: str, model: DecoderModel, dataset: str, sequences: Sequence[Sequence[int]]) -> None:
        self.destination = destination_for(address, ".gguf")
        self._model, self._dataset, self._sequences = model, dataset, sequences
        self._empty_plan = self._plan(lambda name: None)
        """Of the same size, for the checks that come before calibration."""

    def check(self, output: Destination, force: bool, sources: Collection[str]) -> None:
        address = str(self.destination)
        if address == str(output) or address.startswith(str(output).rstrip("/") + "/"):
            raise InputError(f"--save-imatrix {address} is the output, or lies in it. Give it a place of its own.")
        self.destination.check(self._empty_plan, force, sources)

    def write(self, manifest: Manifest, schedule: Schedule) -> None:
        importance = self._model.quantization.measurements.importance
        assert importance
        job = structs.replace(manifest.job, target="imatrix")
        own = Manifest(tool_version=manifest.tool_version, job=job, warnings=(), files=())
        paths = RecordedPaths(self.destination.location().parent)
        write(self._plan(importance), self.destination, own.to_publish(paths), schedule=schedule)

    def _plan(self, importance: Callable[[str], Importance | None]) -> Plan:
        entries = entries_for(self._model, importance)
        longest = max(map(len, self._sequences))
        file = imatrix_file(self.destination.name, entries, self._dataset, len(self._sequences), longest)
        return Plan([file], usage=lambda path: ())

"""Step 2: reading an export by its consumer's rules."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from ..app import registry
from ..app.loading import load
from ..canonical.model import Model
from ..common.errors import InputError, import_extra
from ..engines.session import Session
from ..readers.opennmt import model as opennmt
from ..readers.trtllm import model as trtllm
from ..readers.trtllm.config import read_checkpoint_config
from ..readers.yalm import model as yalm
from ..runtime_formats.text import read_fields
from ..storage.location import Location
from ..tensors.tensor import Tensor
from .report import Step, counted, judged

_AS_STORED = {"trtllm": trtllm.read_as_stored, "opennmt": opennmt.read_as_stored, "yalm": yalm.read_as_stored}


@dataclass(frozen=True)
class Export:
    location: Location
    target: str
    model: Model
    """What the consumer computes, with each tensor in the type that its file has."""
    runtime: Callable[[], Session] | None = None
    """Starts the real consumer, where that runs on a CPU."""
    later_rounding: tuple[str, ...] = ()
    """What the consumer will round, beyond the stored values."""


def target_of(location: Location) -> str:
    """For an export without a manifest."""
    if any(name.endswith(".onnx") for name in location.names() or [location.name]):
        return "onnx"
    if reader := next((reader for reader in registry.readers() if reader.detect(location)), None):
        return reader.name
    raise InputError(f"{location} is not an export. Give the folder or the file that `weightcast export` wrote.")


def check_structure(
    location: Location, target: str, source: Model | None, pool: Executor
) -> tuple[Step, Export | None]:
    if target not in registry.TARGETS and not any(reader.detect(location) for reader in registry.readers()):
        return Step("not checked", f"no reader is installed for the target {target}"), None
    if target == "onnx":
        import_extra("onnx", "onnx")  # Its absence is no fault of the export.
    try:
        export = _open(location, target, source)
        model = export.model
        warnings = [warning for found in pool.map(lambda check: list(check()), model.checks) for warning in found]
        if source is None:  # Otherwise the comparison reads every value.
            list(pool.map(_read_through, model.tensors.values()))
    except InputError as error:
        return judged("", [str(error)]), None
    summary = f"{counted(len(model.tensors), 'tensor')} by the rules of {target}"
    return Step("passed", summary), replace(export, model=replace(model, warnings=(*model.warnings, *warnings)))


def _open(location: Location, target: str, source: Model | None) -> Export:
    if target == "onnx":
        from .onnx import open_export

        opened = open_export(location.folder, source)
        return Export(location, target, opened.model, opened.session)
    model = _AS_STORED.get(target, load)(location)
    return Export(location, target, model, later_rounding=_later_rounding(location) if target == "trtllm" else ())


def _later_rounding(checkpoint: Location) -> tuple[str, ...]:
    quantization = read_checkpoint_config(read_fields(checkpoint.folder / "config.json")).quantization
    scheme = quantization.scheme or ""
    rounded = {
        "the weights, which trtllm-build quantises": scheme in ("W8A16", "W4A16"),
        "activations to fp8": scheme.startswith("FP8"),
        "the kv cache": quantization.kv_cache,
    }
    return tuple(f"The cost of rounding {what}." for what, applies in rounded.items() if applies)


def _read_through(tensor: Tensor) -> None:
    """Reading fails on NaN and infinity."""
    for _ in tensor.blocks(tensor.dtype):
        pass

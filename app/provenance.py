"""What a manifest says about an export's inputs, and whether an earlier export did the same job."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ..canonical.model import Origin
from ..common.digests import json_digest
from ..common.errors import InputError
from ..exporters.base import Options
from ..runtime_formats.local_paths import RecordedPaths
from ..runtime_formats.manifest import Input, Job, Manifest
from ..runtime_formats.plan import Plan
from ..storage.location import STAMP

_HUB_COMMIT = re.compile(r"hf://[^@]+@([^/]+)")


def job_of(origin: Origin, target: str, options: Mapping[str, Any], drop: tuple[str, ...]) -> Job:
    def given(role: str, address: str | None) -> Input | None:
        return None if address is None else described(address, origin.files[role])

    options, overrides = json.loads(json.dumps([options, origin.overrides], default=str))  # as a manifest reads back
    source = given("source", origin.source) or Input(None, None)
    loras = tuple(described(address, origin.files[f"lora {number}"]) for number, address in enumerate(origin.loras, 1))
    first_lora = loras[0] if loras else None
    tokenizer = given("tokenizer", origin.tokenizer)
    config = given("config", origin.config)
    return Job(target, options, source, first_lora, tokenizer, overrides, drop, loras[1:], config)


def described(address: str, files: Mapping[str, str]) -> Input:
    """`files` has the identity of each file that was read, by its address."""
    marks = sorted((name.replace("\\", "/").rpartition("/")[2], mark) for name, mark in files.items())
    identity = json_digest([(name, mark.partition(STAMP)[0]) for name, mark in marks])
    stamp = json_digest(marks) if any(STAMP in mark for _, mark in marks) else None
    on_hub = _HUB_COMMIT.match(address)
    return Input(address, identity, stamp, on_hub[1] if on_hub else None)


def checked_labels(label: Mapping[str, Any] | None) -> dict[str, str]:
    """A number or a truth value is taken as it is written in JSON."""
    if not isinstance(label := label or {}, Mapping):
        raise InputError(f"label must map keys to values, not be {label!r}.")
    for key, value in label.items():
        if not (isinstance(key, str) and key and isinstance(value, str | int | float)):
            raise InputError(f"The label {key!r} must have a name, and text or a number for its value, not {value!r}.")
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in sorted(label.items())}


def flags_of(options: Options) -> dict[str, Any]:
    """The value of each of the target's flags, by the flag's name."""
    return {flag.name: getattr(options, flag.name) for flag in dataclasses.fields(options)}


def is_up_to_date(stored: Manifest, wanted: Manifest, options: Options, sha256: bool, paths: RecordedPaths) -> bool:
    """Whether an earlier export's manifest has all that `wanted` would."""
    has_digests = not sha256 or all(file.sha256 for file in stored.files)
    stored_job, job = (each.job.with_paths(paths.comparable) for each in (stored, wanted))
    return has_digests and stored.labels == wanted.labels and _is_same_job(stored_job, job, options)


def _is_same_job(stored: Job, job: Job, options: Options) -> bool:
    """A manifest lacks the options that its target gained later. Such an option matches as long as it is at its
    default, so the default of a new option must keep the bytes that the target wrote without it.

    `rounding` is the exception: where it is lacking, the codes were rounded to nearest.
    """
    defaults = flags_of(type(options)())
    changed = {name for name, value in flags_of(options).items() if value != defaults[name]}
    at_default = {name: value for name, value in job.options.items() if name not in changed}
    if job.options.get("rounding"):
        at_default["rounding"] = "nearest"
    return replace(stored, options={**at_default, **stored.options}) == job


def resume_key(manifest: Manifest, plan: Plan, sha256: bool) -> str:
    """Covers the job and the release; and the layout, so that a receipt is never matched to other bytes."""
    layout = [(file.name, list(file.offsets)) for file in plan.files]
    return hashlib.sha256(manifest.to_bytes() + json.dumps([layout, sha256]).encode()).hexdigest()

"""The commands from a source to a running server."""

from __future__ import annotations

import itertools
import json
import os
import shlex
from collections.abc import Iterator

from ...canonical.model import Model
from ...common.texts import BUILTIN
from ...exporters.hf.pytorch_backend import serve_commands
from ...exporters.server_options import BATCH_TOKENS
from ...exporters.travel.needed import has_tokenizer
from ...exporters.trtllm.serving import serve_command
from .routes import TARGETS, Route


def commands_for(route: Route, model: Model, context: int, batch: int) -> Iterator[str]:
    folder = _free_name("checkpoint" if route.name == "engine" else "model")
    yield shlex.join(["weightcast", "export", TARGETS[route.name], *_export_words(route, model, folder)])
    if route.name == "engine":
        engine = _free_name("engine")
        yield f"weightcast build {folder} {engine} --max-seq-len {context} --max-batch-size {batch}"
        yield serve_command(engine, batch, context, has_tokenizer(model), bool(route.windows))
        return
    flags = {"tp_size": route.tp, "pp_size": route.pp, "max_seq_len": context, "max_batch_size": batch}
    flags |= {"max_num_tokens": context} if context > BATCH_TOKENS else {}
    yield from serve_commands(folder, model, route.config, **flags)


def _free_name(stem: str) -> str:
    """One that nothing in the working directory has. The source itself is often called "model"."""
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


def _export_words(route: Route, model: Model, folder: str) -> Iterator[str]:
    origin = model.origin
    yield from (origin.source or "SOURCE", folder)
    for adapter in origin.loras:
        yield from ("--lora", adapter)
    for flag, address in (("--tokenizer", origin.tokenizer), ("--config", origin.config)):
        yield from (flag, address) if address else ()
    for key, value in origin.overrides.items():
        yield from ("--set", f"{key}={json.dumps(value)}")
    for key, value in route.flags.items():
        yield from () if key in ("tp", "pp") and value == 1 else (f"--{key}", str(value))
    if route.is_calibrated:
        yield from ("--calibrate", BUILTIN)

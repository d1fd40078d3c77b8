"""`weightcast build`: check a TensorRT-LLM checkpoint, then drive trtllm-build."""

from __future__ import annotations

import shlex
from dataclasses import replace
from pathlib import Path

import click

from ..canonical.config import Config
from ..canonical.model import DecoderModel
from ..canonical.parts.rope import DynamicScaling
from ..common.errors import InputError, UnsupportedError
from ..common.fields import count
from ..engines.trtllm_build import PROGRAM, Build
from ..exporters.companions import companion_files
from ..exporters.server_options import BATCH_TOKENS, SERVER_FILE
from ..exporters.travel.needed import has_tokenizer, tokenizer_files
from ..exporters.trtllm.serving import (
    builder_settings,
    plugin_faults,
    refuse_latent_attention,
    serve_command,
    server_files,
)
from ..exporters.trtllm_lora.building import lora_flags
from ..readers.trtllm import READER
from ..readers.trtllm.model import read_as_stored
from ..runtime_formats.manifest import read_manifest
from ..runtime_formats.text import read_fields
from ..storage.local import LocalLocation
from .flags import json_flag
from .printing import human_bytes, print_json, say, show, warn

EXAMPLES = """\b
Examples:
  weightcast build ckpt/ engine/ --max-seq-len 4096
  weightcast build ckpt/ engine/ --dry-run
  weightcast build ckpt/ engine/ -- --gather_context_logits"""
_COUNT = click.IntRange(min=1)


@click.command("build", epilog=EXAMPLES)
@click.argument("checkpoint", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("engine", metavar="ENGINE_DIR", type=click.Path(path_type=Path))
@click.argument("passed", metavar="[-- FLAGS]", nargs=-1)
@click.option("--max-seq-len", type=_COUNT, metavar="N", help="Prompt plus output. Default: the context, up to 8192.")
@click.option("--max-batch-size", type=_COUNT, metavar="N", help="Requests served at once. Default: 8.")
@click.option("--workers", type=_COUNT, metavar="N", help="Ranks built at once, each on its own GPU. Default: 1.")
@click.option("--lora", metavar="DIR", multiple=True, help="Serve this `export trtllm-lora` adapter, and its like.")
@click.option("--dry-run", is_flag=True, help="Print the command and the weight bytes per GPU, and build nothing.")
@click.option("--force", is_flag=True, help="Replace an earlier engine, once the new one is whole.")
@json_flag
def command(
    checkpoint: Path,
    engine: Path,
    passed: tuple[str, ...],
    max_seq_len: int | None,
    max_batch_size: int | None,
    workers: int | None,
    lora: tuple[str, ...],
    dry_run: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Build a TensorRT-LLM engine from an export, with trtllm-build of release 1.2. FLAGS go to it as they are."""
    folder = LocalLocation(checkpoint)
    model = _read(folder)
    _check_length(model.config, max_seq_len)
    defaults = builder_settings(model.config.context, max_seq_len, max_batch_size) | {"--workers": workers or 1}
    fields = read_fields(folder / "config.json")
    ranks = fields.section("mapping").get("world_size", count, 1)
    if lora and any(word.startswith(("--lora", "--max_lora")) for word in passed):
        raise InputError("--lora sets the builder's LoRA flags. Leave them out after `--`.")
    passed += tuple(lora_flags([LocalLocation(each) for each in lora], model.config, fields))
    build = Build(checkpoint, engine, ranks, defaults, passed, _companions(folder, model), model.family or "llama")
    for flag, value in (("--max_seq_len", max_seq_len), ("--max_batch_size", max_batch_size), ("--workers", workers)):
        if value and build.passes(flag):
            raise InputError(f"{flag} is given both before and after `--`. Leave one out.")
    build.replaced(force)
    program = None if dry_run else build.find_program()
    manifest = read_manifest(folder)
    faults = list(plugin_faults(model.config))
    warnings = list(dict.fromkeys([*(manifest.warnings if manifest else ()), *model.warnings, *faults]))
    if program:
        if faults and build.value_of("--gpt_attention_plugin") != "disable":
            raise UnsupportedError(f"{faults[0]} Serve this model with another runtime: see `weightcast inspect`.")
        warnings += [warning for check in model.checks for warning in check()]
    warn(warnings)
    _announce(build)
    if program:
        build.run(program, force, say)
    _report(build, _serve_command(build, model, dry_run), warnings, dry_run, as_json)


def _read(folder: LocalLocation) -> DecoderModel:
    if not READER.detect(folder):
        raise InputError(f"{folder} is not a TensorRT-LLM checkpoint. Make one with `weightcast export trtllm`.")
    model = read_as_stored(folder)
    refuse_latent_attention(model.config)
    return replace(model, folder=folder)


def _companions(folder: LocalLocation, model: DecoderModel) -> dict[str, bytes]:
    """The server's options travel as they are, since the user may have added some."""
    edited = {SERVER_FILE: (folder / SERVER_FILE).read_bytes()} if SERVER_FILE in folder.names() else {}
    unread = {path: (folder / path).read_bytes() for path in tokenizer_files(model) if "/" not in path}
    return companion_files(model) | unread | server_files(model.config) | edited


def _serve_command(build: Build, model: DecoderModel, dry_run: bool) -> str:
    """For the sizes that the engine has, or in a dry run for those that it would be given."""
    built = {} if dry_run else read_fields(LocalLocation(build.engine) / "config.json").section("build_config").values
    batch, tokens = (built.get(key) or build.value_of(f"--{key}") for key in ("max_batch_size", "max_num_tokens"))
    step_tokens = int(str(tokens)) if str(tokens).isdecimal() else BATCH_TOKENS
    has_options = SERVER_FILE in build.companions
    return serve_command(str(build.engine), batch, step_tokens, has_tokenizer(model), has_options)


def _check_length(config: Config, length: int | None) -> None:
    """Only dynamic rope scaling reaches past the table of positions."""
    scaling = config.find(DynamicScaling)
    stretch = scaling.factor if scaling else 1
    if length and length > (longest := int(config.context * stretch)):
        raise InputError(f"--max-seq-len {length} is more than the {longest} positions of this checkpoint. Lower it.")


def _announce(build: Build) -> None:
    say("Settings: " + ", ".join(f"{flag[2:]} {value}" for flag, value in build.settings.items()))
    gpus = f"{build.ranks} GPUs" if build.ranks > 1 else "1 GPU"
    say(f"Weights: {human_bytes(max(build.weight_bytes))} per GPU at most, on {gpus}")


def _report(build: Build, usage: str, warnings: list[str], dry_run: bool, as_json: bool) -> None:
    line, engine = shlex.join([PROGRAM, *build.arguments(build.engine)]), str(build.engine)
    if as_json:
        print_json(
            {
                "status": "planned" if dry_run else "built",
                "output": engine,
                "command": line,
                "weight_bytes": build.weight_bytes,
                "warnings": warnings,
                "usage": [usage],
            }
        )
    else:
        show(line if dry_run else f"Built {engine}. Use it with:\n  {usage}")

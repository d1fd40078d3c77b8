"""From a model and a target's name to a plan: options, dropped features, the verdict and the vocabulary check."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from ..canonical.features import FEATURES, droppable, without
from ..canonical.model import DecoderModel, Model
from ..common.coded import Coded, code_of
from ..common.errors import InputError, UnsupportedError, listing, suggestion
from ..exporters.base import AnyExporter, Options, flag_of
from ..exporters.travel import with_source_files
from ..exporters.travel.links import refuse_linked_text
from ..exporters.unused import refuse_unused
from ..readers.hf.text_model import lacks_other_parts, text_model_of
from ..runtime_formats.local_paths import without_local_paths
from ..runtime_formats.plan import OutputFile, Plan
from ..tensors import dtypes
from ..tensors.tensor import Tensor
from . import registry
from .text_settings import stopping_at_end_token, text_warnings

_SUFFIXES = (".gguf", ".ggml", ".yalm", ".onnx", ".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".engine", ".zip")


def parse_options(exporter: AnyExporter, given: Mapping[str, Any]) -> Options:
    """Check values from flags, keywords or a recipe against what the target declares. None means the default."""
    fields = dataclasses.fields(exporter.options)
    declared = {name: field for field in fields for name in (field.name, flag_of(field))}
    values = {}
    for name, value in given.items():
        if name not in declared:
            raise InputError(f"The target {exporter.name} has no option {name}. {suggestion(name, declared)}")
        field = declared[name]
        if value is None:
            continue
        if field.name in values:
            raise InputError(f"{field.name} and {flag_of(field)} are the same option. Give only one.")
        values[field.name] = _parsed(flag_of(field), value, field.metadata)
    options: Options = exporter.options(**values)
    return options


def _parsed(name: str, value: Any, declared: Mapping[str, Any]) -> Any:
    flag, kind, choices = "--" + name.replace("_", "-"), declared["kind"], declared["choices"]
    if name == "dtype":
        value = str(value).lower().removeprefix("torch.")
        value = dtypes.ALIASES.get(value, value)
    try:
        if kind:
            return kind(value)
        if choices and value not in choices:
            raise ValueError(f"one of {', '.join(choices)}" if len(choices) > 1 else choices[0])
    except ValueError as error:
        raise InputError(f"{flag} must be {error}, not {value}.") from None
    return value


def feature_names(drop: Iterable[str]) -> tuple[str, ...]:
    """One name may stand for a list of one."""
    return tuple(sorted({drop} if isinstance(drop, str) else set(drop)))


def drop_features(model: Model, names: Iterable[str]) -> Model:
    """The model without these features, and with a warning for each that it had."""
    for name in names:
        model = model.as_decoder()
        config = without(model.config, name)
        if config != model.config:
            kept = {key: model[key] for key in config.shapes()}
            cost = "".join(_size_of(tensor, key) for key, tensor in model.tensors.items() if key not in kept)
            message = f"Dropped {FEATURES[name].description} (--drop {name}): the export computes other logits.{cost}"
            warnings = (*model.warnings, Coded("dropped-feature", message))
            model = replace(model, config=config, tensors=kept, warnings=warnings)
    return model


def _size_of(dropped: Tensor, name: str) -> str:
    return f" The values of {name} are up to {abs(dropped.numpy(dtypes.F32)).max():.2g} in size."


class Planned(NamedTuple):
    model: Model
    """In the form that the target was given."""
    plan: Plan
    warnings: list[str]


def plan_export(model: Model, exporter: AnyExporter, options: Options, name: str) -> Planned:
    """Every check that needs neither weights nor a destination, and then the plan."""
    if options.modalities == "text" or (exporter.by_name and not options.modalities and lacks_other_parts(model)):
        model = text_model_of(model)
    with _advising(model, exporter):
        model = exporter.narrow(model)
    model = stopping_at_end_token(exporter.prepare(model, options))
    with _advising(model, exporter):
        caveats = exporter.judge(model, options)
    warnings = [*model.warnings, *caveats, *vocabulary_warnings(model)]
    plan = exporter.plan(model, options, name)
    if exporter.suffix is None:
        plan = with_source_files(plan, model, options.include)
    if exporter.name in registry.TARGETS:  # Another package's target may mean to write only a part of the model.
        refuse_unused(model, plan, exporter.name)
        plan = replace(plan, files=[_without_local_paths(file) for file in plan.files])
        warnings += text_warnings(model, plan)
    refuse_linked_text(model, None if exporter.suffix else options.include)
    warnings = [each for each in warnings if code_of(each) not in plan.settled]
    return Planned(model, plan, [*warnings, *plan.warnings])


def _without_local_paths(file: OutputFile) -> OutputFile:
    match file.segments:
        case [bytes(data)]:
            return replace(file, segments=[without_local_paths(file.name, data)])
    return file


@contextmanager
def _advising(model: Model, exporter: AnyExporter) -> Iterator[None]:
    """Add the ways out to a target's refusal: a feature to drop, and the targets that take the model."""
    try:
        yield
    except UnsupportedError as error:
        able = [target for target in registry.targets() if _takes(registry.exporter(target), model)]
        if exporter.name in able:
            raise
        others = f" Targets that take this model: {', '.join(able)}." if able else ""
        advice = "" if "--drop" in str(error) else _drop_advice(model, exporter)
        raise UnsupportedError(f"{error}{advice}{others}") from None


def _drop_advice(model: Model, exporter: AnyExporter) -> str:
    """Names a feature without which the target takes the model, having tried that."""
    for name in droppable():
        with suppress(InputError):
            if (lesser := drop_features(model, [name])) is not model and _takes(exporter, lesser):
                return f" To export it without {FEATURES[name].description}, at a cost in accuracy, add --drop {name}."
    return ""


def _takes(exporter: AnyExporter, model: Model) -> bool:
    try:
        exporter.judge(model, exporter.options())
    except InputError:
        return False
    return True


def vocabulary_warnings(model: Model) -> list[str]:
    """Report the tokens that have no embedding row. No model can do without its start and stop tokens."""
    if not isinstance(model, DecoderModel):
        return []
    rows, generation, tokenizer = model.config.vocab_size, model.generation, model.tokenizer
    beyond = tokenizer.ids_beyond(rows) if tokenizer else {}
    needed = {generation.bos_id, *generation.stop_ids, *((tokenizer.bos_id, tokenizer.eos_id) if tokenizer else ())}
    if vital := [f"{token!r} (id {id})" for id, token in beyond.items() if id in needed]:
        raise InputError(
            f"The embedding has {rows} rows, so none for the start or stop token {listing(vital)}. "
            "Resize the embedding, or give the model's own tokenizer with --tokenizer."
        )
    tokens = listing(f"{token!r} (id {id})" for id, token in beyond.items())
    message = f"The embedding has {rows} rows, so none for {tokens}: prompts must not hold them."
    return [Coded("tokens-without-rows", message)] if beyond else []


def suffix_warnings(name: str, exporter: AnyExporter) -> list[str]:
    """People and programs take a file for what its name says."""
    suffix = PurePath(name).suffix.lower()
    if suffix == exporter.suffix or suffix not in _SUFFIXES:
        return []
    writes = f"a {exporter.suffix} file" if exporter.suffix else "a folder"
    return [Coded("misleading-name", f"{name} is named as a {suffix} file, but {exporter.name} writes {writes}.")]

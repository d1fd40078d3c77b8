"""The verification rules of an ONNX folder. Its model is the graph's initializers, under what config.json states."""

from __future__ import annotations

from ....canonical.config import Config
from ....canonical.model import DecoderModel, Model
from ....common.errors import InputError
from ....engines.onnx_session import OnnxSession
from ....families import family_for
from ....readers.common.generation import read_generation
from ....readers.tokenizers import find_tokenizer
from ....runtime_formats.checks import AGAIN
from ....runtime_formats.onnx import GRAPH_FILE, read_onnx
from ....runtime_formats.text import read_fields
from ....storage.location import Location
from ...export import Export
from ...rules import Dependency, Runtime, TargetRules
from ...tokens import require_tokenizer
from .genai import genai_config_faults, read_genai_config
from .graph import GraphCheck


def _holds_graph(location: Location) -> bool:
    return any(name.endswith(".onnx") for name in location.names() or [location.name])


def _open(location: Location, source: Model | None) -> Export:
    folder = location.folder
    graph, config = read_onnx(folder), _config(folder, source)
    weights = {name: tensor for name, tensor in graph.weights.items() if not name.startswith("rope.")}
    generation = read_generation([read_genai_config(folder).section("model")], None)
    model = DecoderModel(weights, "onnx", tokenizer=find_tokenizer(folder), generation=generation, config=config)
    try:
        for fault in GraphCheck(graph, config).faults():
            raise InputError(f"{folder / GRAPH_FILE} disagrees with its config: {fault}. {AGAIN}")
    except (LookupError, ValueError) as error:
        raise InputError(f"{folder / GRAPH_FILE} is not laid out as weightcast's graphs are ({error!r}).") from None
    return Export(location, model)


def _config(folder: Location, source: Model | None) -> Config:
    if (folder / "config.json").is_file():
        fields = read_fields(folder / "config.json")
        return family_for(fields).read_config(fields)
    if source is None:
        raise InputError(f"{folder} has no config.json, so only its source can tell what it should be: add --source.")
    return source.as_decoder().config


RULES = TargetRules(
    recognises=_holds_graph,
    dependencies=(Dependency("onnx", extra="onnx"),),
    open_as_stored=_open,
    file_checks=(genai_config_faults,),
    check_tokens=require_tokenizer,
    runtime=Runtime(
        Dependency("onnxruntime", extra="onnx"),
        start=lambda export: OnnxSession(export.location.folder.address),
        runs="graph",
    ),
)

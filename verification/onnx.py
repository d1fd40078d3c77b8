"""An ONNX folder as a model: its initializers, under the config that its config.json states.

Running the graph shows most faults, but not those at far positions, nor any in a model too large to run. So the numbers
that the graph holds are compared with that config too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..canonical.config import Config
from ..canonical.model import Model
from ..canonical.parts.attention import Attention
from ..canonical.parts.rope import DynamicScaling, LongRopeScaling, Rope
from ..common.errors import InputError
from ..common.fields import Fields
from ..engines.onnx_session import OnnxSession
from ..engines.session import Session
from ..families import family_for
from ..readers.common.checks import AGAIN
from ..readers.hf.generation import read_generation
from ..readers.tokenizers import find_tokenizer
from ..runtime_formats.onnx import GRAPH_FILE, Contents, Node, read_onnx
from ..runtime_formats.text import read_fields
from ..storage.location import Location
from ..tensors.tensor import Tensor


@dataclass(frozen=True)
class OnnxExport:
    folder: Location
    model: Model

    def session(self) -> Session:
        return OnnxSession(self.folder.address)


def open_export(folder: Location, source: Model | None) -> OnnxExport:
    graph, config = read_onnx(folder), _config(folder, source)
    genai = read_fields(folder / "genai_config.json").section("model")
    tables = {name: tensor for name, tensor in graph.weights.items() if name.startswith("rope.")}
    weights = {name: tensor for name, tensor in graph.weights.items() if name not in tables}
    generation = read_generation([genai], None)
    model = Model(config, weights, "onnx", tokenizer=find_tokenizer(folder), generation=generation)
    try:
        for fault in _Inspection(graph, config).faults():
            raise InputError(f"{folder / GRAPH_FILE} disagrees with its config: {fault}. {AGAIN}")
    except (LookupError, ValueError) as error:
        raise InputError(f"{folder / GRAPH_FILE} is not laid out as weightcast's graphs are ({error!r}).") from None
    _check_genai(genai, config)
    return OnnxExport(folder, model)


def _config(folder: Location, source: Model | None) -> Config:
    if (folder / "config.json").is_file():
        fields = read_fields(folder / "config.json")
        return family_for(fields).read_config(fields)
    if source is None:
        raise InputError(f"{folder} has no config.json, so only its source can tell what it should be: add --source.")
    return source.config


def _context(config: Config) -> int:
    scalings = [layer.attention.rope.scaling for layer in config.layers if layer.attention.rope]
    return min(
        each.original_context if isinstance(each, DynamicScaling) else config.context for each in [None, *scalings]
    )


def _check_genai(stated: Fields, config: Config) -> None:
    decoder, attention = stated.section("decoder"), config.layers[0].attention
    for fields, key, value in (
        (stated, "vocab_size", config.vocab_size),
        (stated, "context_length", _context(config)),
        (decoder, "num_hidden_layers", len(config.layers)),
        (decoder, "num_key_value_heads", attention.kv_heads),
        (decoder, "head_size", attention.head_dim),
    ):
        if fields.raw(key) != value:
            raise InputError(f"{fields.origin}: {fields.prefix}{key} must be {value}, not {fields.raw(key)}. {AGAIN}")


class _Inspection:
    def __init__(self, graph: Contents, config: Config) -> None:
        self.graph, self.config = graph, config
        self.makers = {name: node for node in graph.nodes for name in node.outputs}
        self.tables: set[tuple[str, str, Rope]] = set()

    def faults(self) -> Iterator[str]:
        used = {name for node in self.graph.nodes for name in node.inputs}
        yield from (f"no node reads {name}" for name in self.graph.weights if name not in used)
        for node in self.graph.nodes:
            if node.kind.endswith("Normalization"):
                yield from _differing(node, {"epsilon": self.config.wiring.norm.eps})
        for index, layer in enumerate(self.config.layers):
            yield from self._attention(self.makers[f"present.{index}.key"], layer.attention)
        for cos, sin, rope in self.tables:
            for name, turn in ((cos, np.cos), (sin, np.sin)):
                if not _holds_table(self.graph.weights[name], rope, _context(self.config), turn):
                    yield f"{name} is not the table of the config's rope"

    def _attention(self, node: Node, attention: Attention) -> Iterator[str]:
        heads = {"q_num_heads": attention.heads, "kv_num_heads": attention.kv_heads}
        yield from _differing(node, {**heads, "scale": attention.score_scale, "softcap": attention.soft_cap or 0})
        window, wanted = (min(size or math.inf, self.config.context) for size in (self._window(node), attention.window))
        if window != wanted:
            yield f"{node.outputs[0]} sees {window} tokens, not {wanted}"
        if attention.rope:
            for rotation in (self.makers[name] for name in node.inputs[:2]):
                yield from _differing(rotation, {"rotary_embedding_dim": attention.rope.dims, "interleaved": 0})
                self.tables.add((rotation.inputs[1], rotation.inputs[2], attention.rope))

    def _window(self, attention: Node) -> int | None:
        """A window narrows the mask by a comparison with its size."""
        mask = self.makers[attention.inputs[3]]
        if mask.kind != "And":
            return None
        return int(self.graph.constants[self.makers[mask.inputs[1]].inputs[1]].numpy())


def _differing(node: Node, wanted: Mapping[str, float]) -> Iterator[str]:
    for key, value in wanted.items():
        if not math.isclose(stated := node.attributes.get(key, 0), value, rel_tol=1e-6):
            yield f"the {key} of {node.outputs[0]} is {stated:g}, not {value:g}"


def _holds_table(table: Tensor, rope: Rope, context: int, turn: Any) -> bool:
    """LongRoPE has the rows for short sequences first, then those for long ones."""
    short = rope.scaling.original_context if isinstance(rope.scaling, LongRopeScaling) else context
    parts = [(0, short), (short, context)] if short < context else [(0, context)]
    if table.shape != (sum(length for _, length in parts), rope.dims // 2):
        return False
    step = rope.magnitude * np.finfo(table.dtype).eps
    for start, length in parts:
        for row, block in table[start : start + length].blocks():
            angles = np.outer(np.arange(row, row + len(block)), rope.frequencies(length))
            if np.abs(block - rope.magnitude * turn(angles)).max() > step:
                return False
    return True

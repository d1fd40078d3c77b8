"""The ONNX container: a graph in protobuf, and its weights in a data file that the plan streams.

The onnx package is imported only to write or read the graph. onnx-ir would build it too, but takes a second to import.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..common.errors import InputError, import_extra
from ..storage.location import Location
from ..tensors.compose import from_array
from ..tensors.dtypes import Array, DType
from ..tensors.stored import Stored
from ..tensors.tensor import Tensor
from .plan import OutputFile, Segment, packed, size_of
from .protobuf import field_header

OPSET, IR_VERSION = 23, 11
ALIGNMENT = 64
GRAPH_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"


class Node(NamedTuple):
    kind: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]


class Value(NamedTuple):
    """A declared type. A dimension is a size, or a name for one that varies."""

    name: str
    dtype: DType
    shape: Sequence[int | str]


class _Encoder:
    """A repeated field of a graph, encoded batch by batch. As objects, a mixture's nodes would take a gigabyte."""

    BATCH = 4096

    def __init__(self, name: str) -> None:
        self.count, self._name = 0, name
        self._encoded: list[Segment] = []
        self._start_batch()

    def add(self, **fields: Any) -> None:
        self._entries.add(**fields)
        self.count += 1
        if self.count % self.BATCH == 0:
            self._encoded = self.encoded()
            self._start_batch()

    def encoded(self) -> list[Segment]:
        return [*self._encoded, *packed(self._batch.SerializeToString())]

    def _start_batch(self) -> None:
        self._batch = _onnx().GraphProto()
        self._entries = getattr(self._batch, self._name)


def _onnx() -> Any:
    return import_extra("onnx", "onnx")


def _attribute(key: str, value: Any) -> Any:
    return _made_attribute(key, tuple(value) if isinstance(value, list) else value)


@functools.lru_cache(256, typed=True)
def _made_attribute(key: str, value: Any) -> Any:
    helper = _onnx().helper
    return helper.make_attribute(key, helper.np_dtype_to_tensor_dtype(value) if key == "to" else value)


@dataclass
class Graph:
    """A graph under construction. Values are known by their names."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    declared: list[Value] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    nodes: _Encoder = field(default_factory=lambda: _Encoder("node"))

    def op(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Add a node, and return its result."""
        return self.multi_op(kind, *inputs, names=[name], **attributes)[0]

    def multi_op(self, kind: str, *inputs: str, names: Sequence[str], **attributes: Any) -> list[str]:
        """Add a node with a result for each of `names`. An empty name is made up, and a None attribute left out."""
        outputs = [name or f"{kind}_{self.nodes.count}_{index}" for index, name in enumerate(names)]
        given = [_attribute(key, value) for key, value in attributes.items() if value is not None]
        self.nodes.add(op_type=kind, input=inputs, output=outputs, name=outputs[0], attribute=given)
        return outputs

    def constant(self, value: float | Sequence[int], dtype: DType | type = np.int64) -> str:
        array = np.array(value, dtype)
        name = f"{array.dtype}({value})"
        self.constants[name] = array
        return name

    def weight(self, name: str, tensor: Tensor) -> str:
        self.weights[name] = tensor
        return name


def onnx_files(graph: Graph) -> list[OutputFile]:
    """Plan the graph's file and its data file. A protobuf message is its encoded fields end to end."""
    onnx = _onnx()
    helper, type_code = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    inputs, outputs, declared = (
        [helper.make_tensor_value_info(name, type_code(dtype), shape) for name, dtype, shape in values]
        for values in (graph.inputs, graph.outputs, graph.declared)
    )
    initializers, data = _external(graph.weights)
    body = [
        *graph.nodes.encoded(),
        onnx.GraphProto(name="decoder", initializer=constants).SerializeToString(),
        *initializers.encoded(),
        onnx.GraphProto(input=inputs, output=outputs, value_info=declared).SerializeToString(),
    ]
    before = onnx.ModelProto(ir_version=IR_VERSION, producer_name="weightcast").SerializeToString()
    after = onnx.ModelProto(opset_import=[{"domain": "", "version": OPSET}])
    helper.set_model_props(after, graph.metadata)
    opening = before + field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, sum(map(size_of, body)))
    return [OutputFile(GRAPH_FILE, [opening, *body, after.SerializeToString()]), OutputFile(DATA_FILE, data)]


def _external(weights: Mapping[str, Tensor]) -> tuple[_Encoder, list[Segment]]:
    """The weights' entries in the graph, and the contents of the data file."""
    type_code, external = functools.cache(_onnx().helper.np_dtype_to_tensor_dtype), _onnx().TensorProto.EXTERNAL
    entries, segments, offset = _Encoder("initializer"), list[Segment](), 0
    for name, tensor in weights.items():
        if gap := -offset % ALIGNMENT:
            segments.append(bytes(gap))
        place = {"location": DATA_FILE, "offset": str(offset + gap), "length": str(tensor.nbytes)}
        entries.add(
            name=name,
            dims=tensor.shape,
            data_type=type_code(tensor.dtype),
            data_location=external,
            external_data=[{"key": key, "value": value} for key, value in place.items()],
        )
        segments.append(tensor)
        offset += gap + tensor.nbytes
    return entries, segments


class OnnxContents(NamedTuple):
    nodes: list[Node]
    constants: dict[str, Tensor]
    weights: dict[str, Tensor]
    """The initializers that lie in the data file."""


def read_onnx(folder: Location) -> OnnxContents:
    """The nodes of a folder's graph, and its initializers as lazy tensors."""
    onnx = _onnx()
    from google.protobuf.message import DecodeError

    file, data = folder / GRAPH_FILE, (folder / DATA_FILE).open()
    contents = OnnxContents([], {}, {})
    try:
        body = onnx.load_model_from_string(file.read_bytes()).graph
        for node in body.node:
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            contents.nodes.append(Node(node.op_type, list(node.input), list(node.output), attributes))
        for entry in body.initializer:
            if not (place := {pair.key: pair.value for pair in entry.external_data}):
                contents.constants[entry.name] = from_array(onnx.numpy_helper.to_array(entry))
                continue
            dtype, offset = onnx.helper.tensor_dtype_to_np_dtype(entry.data_type), int(place["offset"])
            length = math.prod(entry.dims) * dtype.itemsize
            if place["location"] != DATA_FILE or int(place["length"]) != length or min(offset, *entry.dims) < 0:
                raise ValueError(f"{entry.name} is not described as a range of {DATA_FILE}")
            contents.weights[entry.name] = Stored(data, offset, entry.dims, dtype, entry.name)
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}). Export it again.") from None
    return contents

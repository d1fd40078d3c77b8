"""The ONNX container: a graph in protobuf, and its weights in a data file that the plan streams.

The onnx package is imported only to write or read the graph. onnx-ir would build it too, but takes a second to import.
"""

from __future__ import annotations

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
from .plan import OutputFile, Segment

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


@dataclass
class Graph:
    """A graph under construction. Values are known by their names."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    declared: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)

    def op(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Add a node, and return its result."""
        return self.multi_op(kind, *inputs, names=[name], **attributes)[0]

    def multi_op(self, kind: str, *inputs: str, names: Sequence[str], **attributes: Any) -> list[str]:
        """Add a node with a result for each of `names`. An empty name is made up, and a None attribute left out."""
        outputs = [name or f"{kind}_{len(self.nodes)}_{index}" for index, name in enumerate(names)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(Node(kind, inputs, outputs, given))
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
    """Plan the graph's file and its data file."""
    onnx = import_extra("onnx", "onnx")
    helper, type_code = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype
    model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="weightcast")
    model.opset_import.add(domain="", version=OPSET)
    helper.set_model_props(model, graph.metadata)
    body = model.graph
    body.name = "decoder"
    for held, values in ((body.input, graph.inputs), (body.output, graph.outputs), (body.value_info, graph.declared)):
        held.extend(helper.make_tensor_value_info(name, type_code(dtype), shape) for name, dtype, shape in values)
    for kind, inputs, outputs, attributes in graph.nodes:
        node = body.node.add(op_type=kind, input=inputs, output=outputs, name=outputs[0])
        for key, value in attributes.items():
            node.attribute.append(helper.make_attribute(key, type_code(value) if key == "to" else value))
    body.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in graph.constants.items())
    segments: list[Segment] = []
    offset = 0
    for name, tensor in graph.weights.items():
        if gap := -offset % ALIGNMENT:
            segments.append(bytes(gap))
        entry = body.initializer.add(name=name, dims=tensor.shape, data_type=type_code(tensor.dtype))
        entry.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", DATA_FILE), ("offset", offset + gap), ("length", tensor.nbytes)):
            entry.external_data.add(key=key, value=str(value))
        segments.append(tensor)
        offset += gap + tensor.nbytes
    return [OutputFile(GRAPH_FILE, [model.SerializeToString()]), OutputFile(DATA_FILE, segments)]


class Contents(NamedTuple):
    nodes: list[Node]
    constants: dict[str, Tensor]
    weights: dict[str, Tensor]
    """The initializers that lie in the data file."""


def read_onnx(folder: Location) -> Contents:
    """The nodes of a folder's graph, and its initializers as lazy tensors."""
    onnx = import_extra("onnx", "onnx")
    from google.protobuf.message import DecodeError

    file, data = folder / GRAPH_FILE, (folder / DATA_FILE).open()
    contents = Contents([], {}, {})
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

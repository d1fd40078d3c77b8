"""A stand-in for TensorRT: it records the layers that the builder adds, and computes them with torch.

Types are tracked and checked as in a strongly typed network, but floats are computed in fp32 whatever their type.
A tensor's shape is that of a trial run with two tokens.
"""

import ctypes
import enum
import functools
import math
import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch

from . import absent, plugins, ranges
from .plugins import wide

DataType = enum.IntEnum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8 FP8 BF16 INT64 INT4 FP4", start=0)
_TYPES = dict(
    zip(
        ["float32", "float16", "int8", "int32", "bool", "uint8", "fp8", "bfloat16", "int64", "int4", "fp4"],
        DataType,
        strict=True,
    )
)
TORCH_TYPES = {
    kind: getattr(torch, {"fp8": "float8_e4m3fn", "fp4": "uint8"}.get(name, name)) for name, kind in _TYPES.items()
}
_ELEMENTWISE = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "FLOOR_DIV": torch.floor_divide,
    "POW": torch.pow,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "GREATER": torch.gt,
    "LESS": torch.lt,
    "EQUAL": torch.eq,
}
_REDUCTIONS = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}
ENGINES = {}
"""The networks of the last build, by the bytes of their engine files."""


def _name(member):
    """Enums other than DataType are the placeholders of `absent`, which know only their names."""
    return member.__name__


def _axes(mask):
    return [axis for axis in range(8) if mask >> axis & 1]


class Tensor:
    def __init__(self, layer, index, dtype):
        self.layer, self.index, self.dtype, self.name = layer, index, dtype, ""

    @property
    def shape(self):
        return tuple(self.layer.trial[self.index].shape)

    @shape.setter
    def shape(self, shape):
        pass

    def set_dimension_name(self, index, name):
        pass


class Layer:
    """`compute(layer, *values)` reads the settings that the builder assigns to the layer after adding it."""

    name = op = ""
    type = "LAYER"
    collective = second_transpose = reshape_dims = None
    zero_is_placeholder = True

    def __init__(self, inputs, dtypes, compute):
        self.inputs, self.compute = list(inputs), compute
        self.outputs = [Tensor(self, index, dtype) for index, dtype in enumerate(dtypes)]
        self.num_outputs = len(self.outputs)

    def get_output(self, index):
        return self.outputs[index]

    def set_input(self, index, tensor):
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = tensor

    def run(self, value_of):
        results = self.compute(self, *(tensor and value_of(tensor) for tensor in self.inputs))
        return results if isinstance(results, list | tuple) else [results]

    @functools.cached_property
    def trial(self):
        return self.run(lambda tensor: tensor.layer.trial[tensor.index])


class Network:
    name = "network"

    def __init__(self):
        self.layers, self.inputs, self.outputs = [], [], []

    @property
    def num_layers(self):
        return len(self.layers)

    def get_flag(self, flag):
        return True

    def set_weights_name(self, weights, name):
        return True

    def mark_weights_refittable(self, name):
        pass

    def mark_output(self, tensor):
        self.outputs.append(tensor)

    def _add(self, inputs, compute, dtype=None):
        """A layer with one output, whose inputs are widened to fp32."""

        def widened(layer, *values):
            return compute(layer, *(value if value is None else wide(value) for value in values))

        self.layers.append(Layer(inputs, [inputs[0].dtype if dtype is None else dtype], widened))
        return self.layers[-1]

    def add_input(self, name, shape, dtype):
        trial = torch.ones([2 if size < 0 else size for size in shape], dtype=TORCH_TYPES[dtype])
        self.inputs.append(self._add([], lambda layer: wide(trial), dtype).get_output(0))
        return self.inputs[-1]

    def add_constant(self, shape, weights):
        """The builder fills some weights only later, so they are read through their address."""
        dtype = TORCH_TYPES[weights.dtype]
        if weights.dtype == DataType.FP4:  # Two codes stay in each byte.
            shape = (*shape[:-1], shape[-1] // 2)
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(weights.address)
        self.layers.append(layer := Layer([], [weights.dtype], lambda layer: layer.value))
        layer.weights, layer.value = weights, torch.frombuffer(memory, dtype=dtype).reshape(shape)
        return layer

    def add_identity(self, x):
        return self._add([x], lambda layer, x: x)

    def add_cast(self, x, dtype):
        kind = TORCH_TYPES[dtype]
        return self._add([x], lambda layer, x: x.to(torch.float32 if kind.is_floating_point else kind), dtype)

    def add_shape(self, x):
        return self._add([x], lambda layer, x: torch.tensor(x.shape), DataType.INT64)

    def add_unary(self, x, op):
        return self._add([x], lambda layer, x: getattr(torch, _name(op).lower().replace("not", "logical_not"))(x))

    def add_activation(self, x, kind):
        if _name(kind) == "CLIP":
            return self._add([x], lambda layer, x: x.clamp(np.ravel(layer.alpha)[0], np.ravel(layer.beta)[0]))
        return self._add([x], lambda layer, x: getattr(torch, _name(kind).lower())(x))

    def add_elementwise(self, a, b, op):
        assert a.dtype == b.dtype, f"{_name(op)} of {a.dtype.name} and {b.dtype.name}"
        dtype = DataType.BOOL if _name(op) in ("GREATER", "LESS", "EQUAL") else None
        return self._add([a, b], lambda layer, a, b: _ELEMENTWISE[_name(op)](a, b), dtype)

    def add_select(self, condition, a, b):
        return self._add([condition, a, b], lambda layer, *values: torch.where(*values), a.dtype)

    def add_reduce(self, x, op, axes, keep_dims):
        return self._add([x], lambda layer, x: _REDUCTIONS[_name(op)](x, _axes(axes), keep_dims))

    def add_softmax(self, x):
        return self._add([x], lambda layer, x: x.softmax(*_axes(layer.axes)))

    def add_normalization(self, x, scale, bias, axes):
        def compute(layer, x, scale, bias):
            variance, mean = torch.var_mean(x, _axes(axes), correction=0, keepdim=True)
            return (x - mean) / (variance + layer.epsilon).sqrt() * scale + bias

        return self._add([x, scale, bias], compute)

    def add_matrix_multiply(self, a, op_a, b, op_b):
        def compute(layer, a, b):
            return (a.mT if _name(op_a) == "TRANSPOSE" else a) @ (b.mT if _name(op_b) == "TRANSPOSE" else b)

        return self._add([a, b], compute)

    def add_concatenation(self, parts):
        return self._add(parts, lambda layer, *parts: torch.cat(parts, layer.axis))

    def add_gather(self, x, indices, axis):
        def compute(layer, x, indices):
            return x[(slice(None),) * axis + (indices.long(),)]

        return self._add([x, indices], compute)

    def add_gather_v2(self, x, indices, mode):
        assert _name(mode) == "ELEMENT"
        return self._add([x, indices], lambda layer, x, at: x.gather(layer.axis, at.long() % x.shape[layer.axis]))

    def add_scatter(self, x, indices, updates, mode):
        return self._add([x, indices, updates], lambda layer, x, at, new: x.scatter(layer.axis, at.long(), new))

    def add_shuffle(self, x):
        def compute(layer, x, shape=None):
            sizes = layer.reshape_dims if shape is None else shape.tolist()
            if sizes is not None:
                x = x.reshape([x.shape[i] if not n and layer.zero_is_placeholder else n for i, n in enumerate(sizes)])
            return x.permute(list(layer.second_transpose)) if layer.second_transpose else x

        return self._add([x], compute)

    def add_slice(self, x, start, shape, stride):
        def compute(layer, x, *given):
            bounds = [start, shape, stride]
            for index, value in enumerate(given):
                bounds[index] = bounds[index] if value is None else value.tolist()
            for axis, (first, count, step) in enumerate(zip(*bounds, strict=True)):
                x = x.index_select(axis, first + step * torch.arange(count))
            return x

        return self._add([x], compute)

    def add_quantize(self, x, scale, dtype):
        assert dtype == DataType.FP8
        return self._add([x, scale], lambda layer, x, scale: ranges.scaled(x, scale), dtype)

    def add_dequantize(self, x, scale, dtype):
        def compute(layer, x, scale):
            return (x.float().movedim(layer.axis, -1) * scale).movedim(-1, layer.axis)

        return self._add([x, scale], compute, dtype)

    def add_plugin_v2(self, inputs, plugin):
        fields = plugin.fields
        fields.input_names = [tensor.name if tensor in self.inputs else None for tensor in inputs]
        compute, output_types = plugins.PLUGINS[plugin.plugin_type]
        dtypes = [DataType(each) for each in output_types(fields, inputs[0].dtype)]
        self.layers.append(layer := Layer(inputs, dtypes, lambda layer, *values: compute(fields, *values)))
        layer.plugin, layer.collective = plugin, plugins.COLLECTIVES.get(plugin.plugin_type)
        return layer


class Builder(absent.Nothing):
    def create_network(self, flags):
        return Network()

    def create_builder_config(self):
        return _BuilderConfig()

    def build_serialized_network(self, network, config):
        for layer in network.layers:
            vars(layer).pop("trial", None)
            if hasattr(layer, "value"):
                layer.value = layer.value.clone()
        key = f"stand-in engine {id(network)}".encode()
        ENGINES[key] = network
        return key


class _TimingCache:
    def serialize(self):
        return memoryview(b"")


class _BuilderConfig(absent.Nothing):
    num_optimization_profiles = 0

    def add_optimization_profile(self, profile):
        self.num_optimization_profiles += 1

    def create_timing_cache(self, data=b""):
        return _TimingCache()

    get_timing_cache = create_timing_cache


def _plugin_creator(kind, version, namespace):
    def create_plugin(name, fields):
        values = {field.name: field.data.item() if field.data.size == 1 else field.data.tolist() for field in fields}
        return SimpleNamespace(plugin_type=kind, fields=SimpleNamespace(**values))

    return SimpleNamespace(create_plugin=create_plugin)


def install():
    module = sys.modules["tensorrt"] = absent.EmptyModule("tensorrt")
    registry = SimpleNamespace(get_plugin_creator=_plugin_creator, plugin_creator_list=[])
    vars(module).update(
        _TYPES,
        __version__="10.14.1",
        DataType=DataType,
        Builder=Builder,
        INetworkDefinition=Network,
        IConstantLayer=Layer,
        ITensor=Tensor,
        ITimingCache=_TimingCache,
        Dims=tuple,
        NetworkDefinitionCreationFlag=enum.IntEnum("Flag", "STRONGLY_TYPED"),
        Weights=namedtuple("Weights", "dtype address count"),
        PluginField=namedtuple("PluginField", "name data type"),
        PluginFieldCollection=list,
        get_plugin_registry=lambda: registry,
    )

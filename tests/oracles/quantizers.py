"""Quantised checkpoints, each packed and unpacked again by its maker's own code. scripts/install-quantizers fetches it.

Each function writes a tiny model to a folder, and returns the weights that the maker reads back from it.
"""

import __future__

import ast
import atexit
import functools
import importlib
import json
import shutil
import sys
import tempfile
import types
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

PACKAGES = Path(__file__).parents[2] / ".tools" / "quantizers"
_NAMES = ("auto_gptq", "awq", "compressed_tensors", "bitsandbytes")
_PUT_AWAY = {}


@contextmanager
def _importable():
    """Only for the moment, or transformers and peft would find these packages and import their GPU code."""
    assert PACKAGES.is_dir(), "Run scripts/install-quantizers."
    sys.modules.update(_PUT_AWAY)
    try:
        with mock.patch.object(sys, "path", [*sys.path, str(PACKAGES)]):
            yield
    finally:
        for name in [name for name in sys.modules if name.startswith(_NAMES)]:
            _PUT_AWAY[name] = sys.modules.pop(name)


def _import_alone(name):
    """A module without its packages' __init__ files, which need CUDA or an older transformers."""
    with _importable():
        parts = name.split(".")
        for depth in range(1, len(parts)):
            package = sys.modules[".".join(parts[:depth])] = types.ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(PACKAGES.joinpath(*parts[:depth]))]
        return importlib.import_module(name)


def _gptqmodel_functions(file, **context):
    """The functions of a file that cannot be imported without two dozen other packages."""
    tree = ast.parse((PACKAGES / "gptqmodel" / "utils" / file).read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    for function in tree.body:  # These would be evaluated at once.
        function.decorator_list = []
        function.args.defaults = [ast.copy_location(ast.Constant(None), each) for each in function.args.defaults]
    exec(compile(tree, file, "exec", __future__.annotations.compiler_flag), scope := {"torch": torch, **context})
    return scope


def rewrite(source, out, quantize, declaration):
    """Copy a model, with `quantize(weight) -> (tensors, weight read back)` applied to each matrix of its layers."""
    shutil.copytree(source, out)
    config, tensors = json.loads((out / "config.json").read_text()), load_file(source / "model.safetensors")
    expected, conv1d = {}, config["model_type"] == "gpt2"
    for name, weight in list(tensors.items()):
        if weight.ndim == 2 and any(part.isdigit() for part in name.split(".")) and not name.endswith(".gate.weight"):
            parts, restored = quantize((weight.T if conv1d else weight).float().contiguous())
            del tensors[name]
            tensors.update({name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()})
            expected[name] = (restored.T if conv1d else restored).float().numpy()
    save_file(tensors, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": declaration}))
    return expected


def _random_grid(weight, bits, groups, least_zero, sym=False):
    """Random scales and zero points, and a module whose weights lie on that grid. A solver would add nothing."""
    generator = torch.Generator().manual_seed(weight.numel())
    shape = (len(weight), int(groups.max()) + 1)
    scales = ((torch.rand(shape, generator=generator) + 0.5) * 0.2 / 2**bits).half().float()
    zeros = torch.randint(least_zero, 2**bits, shape, generator=generator).float()
    if sym:
        zeros.fill_(2 ** (bits - 1))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(*weight.T.shape, bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def gptq(source, out, *, bits=4, group_size=64, desc_act=False, writer="auto-gptq", sym=False):
    """`writer` is auto-gptq, or GPTQModel in either format. Only GPTQModel can store a zero point of 0."""
    module_class = _import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    convert = _gptqmodel_converters()

    def quantize(weight):
        inputs = weight.shape[1]
        module = module_class(bits, group_size, inputs, len(weight), bias=False)
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        groups = module.g_idx[order] if desc_act else module.g_idx
        linear, scales, zeros = _random_grid(weight, bits, groups.long(), int(writer == "auto-gptq"), sym)
        module.pack(linear, scales.clone(), zeros.clone(), groups)
        if writer == "auto-gptq":
            restored = module(torch.eye(inputs)).T
        else:
            restored, module.qzero_format = linear.weight.data, lambda format: None
            module.qzeros = convert.pack_cols(zeros.T.int(), bits, pack_dtype=torch.int32)
            if writer == "gptqmodel":
                convert.convert_gptq_v2_to_v1_format_module(
                    module, types.SimpleNamespace(bits=bits, pack_dtype=torch.int32)
                )
        return module.state_dict() | {"scales": module.scales.half()}, restored

    declaration = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    if writer != "auto-gptq":
        layout = "gptq_v2" if writer == "gptqmodel-v2" else "gptq"
        declaration |= {"checkpoint_format": layout, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    return rewrite(source, out, quantize, declaration)


@functools.cache
def _gptqmodel_converters():
    fields = _gptqmodel_functions("model_dequant.py", PLANAR_BITS=(5, 6, 7))
    return types.SimpleNamespace(**_gptqmodel_functions("model.py", **fields, BaseQuantLinear=object, log=mock.Mock()))


def awq(source, out, *, group_size=32):
    gemm = _import_alone("awq.modules.linear.gemm")

    def quantize(weight):
        linear, scales, zeros = _random_grid(weight, 4, torch.arange(weight.shape[1]) // group_size, least_zero=0)
        module = gemm.WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
        restored = gemm.dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, group_size)
        return module.state_dict(), restored.T

    declaration = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return rewrite(source, out, quantize, declaration)


def transformers_fp8(source, out, *, block=(32, 64), scale_fmt="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = types.SimpleNamespace(quantization_config=config)

    def quantize(weight):
        values, scales = Fp8Quantize(quantizer).convert({"x.weight": weight}).values()
        restored = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
        return {"weight": values, "weight_scale_inv": scales}, restored

    return rewrite(source, out, quantize, config.to_dict())


@_importable()
def compressed_tensors(source, out, *, format="float-quantized", num_bits=8, type="float", **weights):
    from compressed_tensors import compressors, quantization

    compressor = compressors.BaseCompressor.get_value_from_registry(format)
    arguments = quantization.QuantizationArgs(num_bits=num_bits, type=type, **weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    limit = 2 ** (num_bits - 1) if type == "int" else {8: 448, 4: 6}[num_bits]

    def quantize(weight):
        rows, columns = weight.shape
        height, width = weights.get("block_structure") or (1, weights.get("group_size", columns))
        grid = (1,) if weights["strategy"] == "tensor" else (-(-rows // height), -(-columns // width))
        generator = torch.Generator().manual_seed(rows)
        scales = (torch.rand(grid, generator=generator) + 1) * weight.abs().max() / limit
        state = {"weight": weight, "weight_scale": scales}
        if format.startswith("nvfp4"):
            state |= {"weight_scale": (scales * 2048).to(torch.float8_e4m3fn).float()}
            state |= {"weight_global_scale": torch.tensor([2048.0])}  # It dequantises in bf16, exactly so.
        if format.startswith("mxfp4"):
            state |= {"weight_scale": scales.log2().round().exp2()}
        if not arguments.symmetric:
            state |= {"weight_zero_point": torch.randint(-3, 4, grid, generator=generator, dtype=torch.int8)}
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format, ignore=["lm_head"])
    return rewrite(source, out, quantize, config.model_dump(mode="json"))


@_importable()
def bitsandbytes(source, out, *, kind="nf4", nested=False, blocksize=64, storage=torch.uint8):
    from bitsandbytes import functional

    def quantize(weight):
        if kind == "int8":
            codes, peaks, _ = functional.int8_vectorwise_quant(weight.half())
            stored = {"weight": codes, "SCB": peaks.float(), "weight_format": torch.tensor(0, dtype=torch.uint8)}
            return stored, functional.int8_vectorwise_dequant(codes, peaks.float())
        codes, state = functional.quantize_4bit(weight, None, None, blocksize, nested, kind, storage)
        stored = {f"weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
        state.shape = torch.Size((weight.numel() // blocksize, blocksize))  # Its CPU kernel takes whole blocks a row.
        restored = functional.dequantize_4bit(codes, state).reshape(weight.shape)
        assert (restored - weight).norm() < 0.2 * weight.norm()
        return stored | {"weight": codes}, restored

    bits = 8 if kind == "int8" else 4
    return rewrite(source, out, quantize, {"quant_method": "bitsandbytes", f"load_in_{bits}bit": True})


def _ct(format, bits, strategy, **more):
    kind = "float" if "fp4" in format else "int"
    return compressed_tensors, {"format": format, "num_bits": bits, "type": kind, "strategy": strategy, **more}


MAKERS = {
    "gptq": (gptq, {}),
    "gptq-act-order": (gptq, {"desc_act": True, "group_size": 128}),
    "gptq-2-bit": (gptq, {"bits": 2}),
    "gptq-3-bit-one-group": (gptq, {"bits": 3, "group_size": -1, "desc_act": True}),
    "gptq-8-bit": (gptq, {"bits": 8, "desc_act": True}),
    "gptqmodel": (gptq, {"writer": "gptqmodel"}),
    "gptqmodel-3-bit": (gptq, {"writer": "gptqmodel", "bits": 3}),
    "gptqmodel-v2": (gptq, {"writer": "gptqmodel-v2", "desc_act": True}),
    "awq": (awq, {}),
    "fp8-blocks": (transformers_fp8, {}),
    "fp8-powers-of-two": (transformers_fp8, {"scale_fmt": "ue8m0"}),
    "fp8-whole": (transformers_fp8, {"block": None}),
    "compressed-whole": (compressed_tensors, {"strategy": "tensor"}),
    "compressed-rows": (compressed_tensors, {"strategy": "channel"}),
    "compressed-groups": (compressed_tensors, {"strategy": "group", "group_size": 32}),
    "compressed-ragged-blocks": (compressed_tensors, {"strategy": "block", "block_structure": [128, 128]}),
    "compressed-int4": _ct("pack-quantized", 4, "group", group_size=64),
    "compressed-int4-zeros": _ct("pack-quantized", 4, "group", group_size=32, symmetric=False),
    "compressed-int8-packed": _ct("pack-quantized", 8, "channel"),
    "compressed-int8": _ct("int-quantized", 8, "channel"),
    "compressed-int8-zeros": _ct("int-quantized", 8, "channel", symmetric=False),
    "compressed-nvfp4": _ct("nvfp4-pack-quantized", 4, "tensor_group", group_size=16),
    "compressed-mxfp4": _ct("mxfp4-pack-quantized", 4, "group", group_size=32, scale_dtype=torch.uint8),
    "bnb-nf4": (bitsandbytes, {}),
    "bnb-nf4-nested": (bitsandbytes, {"nested": True}),
    "bnb-fp4-across-rows": (bitsandbytes, {"kind": "fp4", "blocksize": 128, "storage": torch.bfloat16}),
    "bnb-int8": (bitsandbytes, {"kind": "int8"}),
}
"""By name, a function of this file and its settings."""
SIZES = {"num_hidden_layers": 1, "intermediate_size": 320}


@functools.cache
def made(name):
    """(folder, expected weights) of a bf16 Llama by one of `MAKERS`. The folder is shared."""
    from support.models import tiny

    root = Path(tempfile.mkdtemp(prefix="weightcast-quantized-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    maker, settings = MAKERS[name]
    return root / name, maker(tiny(dtype="bfloat16", **SIZES).path, root / name, **settings)

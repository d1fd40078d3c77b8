"""Quantised checkpoints, each packed and unpacked again by its maker's own code. scripts/install-quantizers fetches it.

Each function writes a tiny model to a folder, and returns the weights that the maker reads back from it.
"""

import __future__

import ast
import functools
import importlib
import json
import shutil
import sys
import types
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

PACKAGES = Path(__file__).parents[2] / ".tools" / "quantizers"


@contextmanager
def _importable():
    """Only for the moment, or transformers and peft would find these packages and import their GPU code."""
    assert PACKAGES.is_dir(), "Run scripts/install-quantizers."
    with mock.patch.object(sys, "path", [*sys.path, str(PACKAGES)]):
        yield
    for name in [name for name in sys.modules if name.startswith(("auto_gptq", "awq", "compressed_tensors"))]:
        del sys.modules[name]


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


def _random_grid(weight, bits, groups, least_zero):
    """Random scales and zero points, and a module whose weights lie on that grid. A solver would add nothing."""
    generator = torch.Generator().manual_seed(weight.numel())
    shape = (len(weight), int(groups.max()) + 1)
    scales = ((torch.rand(shape, generator=generator) + 0.5) * 0.2 / 2**bits).half().float()
    zeros = torch.randint(least_zero, 2**bits, shape, generator=generator).float()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(*weight.T.shape, bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def gptq(source, out, *, bits=4, group_size=64, desc_act=False, writer="auto-gptq"):
    """`writer` is auto-gptq, or GPTQModel in either format. Only GPTQModel can store a zero point of 0."""
    module_class = _import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    convert = _gptqmodel_converters()

    def quantize(weight):
        inputs = weight.shape[1]
        module = module_class(bits, group_size, inputs, len(weight), bias=False)
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        groups = module.g_idx[order] if desc_act else module.g_idx
        linear, scales, zeros = _random_grid(weight, bits, groups.long(), least_zero=int(writer == "auto-gptq"))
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

    declaration = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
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


def compressed_tensors(source, out, **weights):
    with _importable():
        from compressed_tensors.compressors import FloatQuantizationCompressor as Compressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=8, type="float", **weights))

    def quantize(weight):
        rows, columns = weight.shape
        height, width = weights.get("block_structure") or (1, weights.get("group_size", columns))
        grid = (1,) if weights["strategy"] == "tensor" else (-(-rows // height), -(-columns // width))
        scales = (torch.rand(grid, generator=torch.Generator().manual_seed(rows)) + 1) * weight.abs().max() / 448
        stored = Compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
        return stored, Compressor.decompress(stored, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format="float-quantized", ignore=["lm_head"])
    return rewrite(source, out, quantize, config.model_dump(mode="json"))

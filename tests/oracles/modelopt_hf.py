"""Hugging Face folders quantised by NVIDIA's ModelOpt. This file also runs as a script in ModelOpt's virtualenv."""

import subprocess
import sys

RECIPES = {
    "tensor": ["FP8_DEFAULT_CFG", "FP8_KV_CFG"],
    "channel": ["FP8_PER_CHANNEL_PER_TOKEN_CFG"],
    "block": ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"],
    "nvfp4": ["NVFP4_DEFAULT_CFG"],
    "mixed": ["NVFP4_DEFAULT_CFG"],  # with attention in FP8
    "awq": ["INT4_AWQ_CFG"],
}


def modelopt_source():
    from support.models import tiny

    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 384}
    return tiny("llama", rope_theta=10000.0, **sizes)  # transformers 4 reads no other base from a config of 5's.


def modelopt_folder(recipe):
    """Shared by all tests. Its simulated.safetensors holds the weights that ModelOpt computed with."""
    from support.tools import made_once

    return made_once("modelopt-hf", _export_all) / recipe


def _export_all(root):
    from oracles.trtllm_modelopt import PYTHON
    from support.quantized import TEXT

    done = subprocess.run(
        [PYTHON, "-I", __file__, modelopt_source().path, TEXT], text=True, capture_output=True, cwd=root
    )
    assert done.returncode == 0, done.stderr[-4000:]


def _export(source, recipe, text):
    import copy

    import torch
    from modelopt.torch import export, quantization
    from safetensors.torch import save_file
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config, *others = (copy.deepcopy(getattr(quantization, name)) for name in RECIPES[recipe])
    for other in others:
        config["quant_cfg"] += other["quant_cfg"]
    if recipe == "mixed":
        config["quant_cfg"] += [
            {"quantizer_name": f"*self_attn*{part}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
            for part in ("weight", "input")
        ]
    ids = torch.tensor([Tokenizer.from_file(f"{source}/tokenizer.json").encode(text).ids])
    sequences = ids.split(min(512, model.config.max_position_embeddings), dim=1)
    quantization.quantize(model, config, lambda model: [model(each) for each in sequences])
    linears = {f"{name}.weight": module for name, module in model.named_modules() if name.endswith("_proj")}
    if recipe not in ("nvfp4", "mixed"):
        simulated = {name: each.weight_quantizer(each.weight).detach().contiguous() for name, each in linears.items()}
    if recipe == "awq":  # The export folds the factors of fused matrices into a norm, and rounds those anew.
        unfused = [name for name in linears if name.endswith(("o_proj.weight", "down_proj.weight"))]
        simulated = {name: simulated[name] * linears[name].input_quantizer.pre_quant_scale for name in unfused}
    export.export_hf_checkpoint(model, export_dir=recipe)
    if recipe in ("nvfp4", "mixed"):  # Its simulation of NVFP4 needs a GPU.
        simulated = {name: _dequantized(module) for name, module in linears.items()}
    save_file(simulated, f"{recipe}/simulated.safetensors")


def _dequantized(module):
    import torch
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    shape = torch.Size((module.out_features, module.in_features))
    if module.weight.dtype != torch.uint8:
        return FP8QTensor(shape, torch.float32, module.weight.data).dequantize(scale=module.weight_scale)
    scales = {"scale": module.weight_scale, "double_scale": module.weight_scale_2, "block_sizes": {-1: 16}}
    return NVFP4QTensor(shape, torch.float32, module.weight.data).dequantize(**scales).contiguous()


if __name__ == "__main__":
    for recipe in RECIPES:
        _export(sys.argv[1], recipe, sys.argv[2])

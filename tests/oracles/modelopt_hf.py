"""Hugging Face folders quantised by NVIDIA's ModelOpt. This file also runs as a script in ModelOpt's virtualenv."""

import atexit
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RECIPES = {
    "tensor": ["FP8_DEFAULT_CFG", "FP8_KV_CFG"],
    "channel": ["FP8_PER_CHANNEL_PER_TOKEN_CFG"],
    "block": ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"],
}


def modelopt_source():
    from support.models import tiny

    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 384}
    return tiny("llama", rope_theta=10000.0, **sizes)  # transformers 4 reads no other base from a config of 5's.


def modelopt_folder(recipe):
    """Shared by all tests. Its simulated.safetensors holds the weights that ModelOpt computed with."""
    return _export_all() / recipe


@functools.cache
def _export_all():
    from oracles.trtllm_modelopt import PYTHON

    root = Path(tempfile.mkdtemp(prefix="weightcast-modelopt-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    done = subprocess.run([PYTHON, "-I", __file__, modelopt_source().path], text=True, capture_output=True, cwd=root)
    assert done.returncode == 0, done.stderr[-4000:]
    return root


def _export(source, recipe):
    import copy

    import torch
    from modelopt.torch import export, quantization
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config, *others = (copy.deepcopy(getattr(quantization, name)) for name in RECIPES[recipe])
    for other in others:
        config["quant_cfg"] += other["quant_cfg"]
    quantization.quantize(model, config, lambda model: model(torch.arange(8)[None]))
    simulated = {
        f"{name}.weight": module.weight_quantizer(module.weight).detach().contiguous()
        for name, module in model.named_modules()
        if name.endswith("_proj")
    }
    export.export_hf_checkpoint(model, export_dir=recipe)
    save_file(simulated, f"{recipe}/simulated.safetensors")


if __name__ == "__main__":
    for recipe in RECIPES:
        _export(sys.argv[1], recipe)

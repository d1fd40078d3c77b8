"""What the tests of quantisation share."""

import functools
import json
import os

import torch
from safetensors.torch import load_file, save_file

from .models import CORPUS
from .tools import lasting_folder

BLOCKS = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 2}
BLOCKS |= {"head_dim": 32, "intermediate_size": 512}
"""Sizes at which every matrix is whole blocks of 128."""
TEXT = " ".join([CORPUS, CORPUS.upper(), CORPUS[::-1], CORPUS.title()])


@functools.cache
def calibration_file():
    """Also keeps what calibration saves out of the user's own cache."""
    folder = lasting_folder()
    os.environ["XDG_CACHE_HOME"] = str(folder)
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder / "text.txt"


def options_for(scheme):
    return {"quant": scheme, **({"calibrate": calibration_file()} if scheme in ("fp8-static", "nvfp4") else {})}


def tensors_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def assert_same_bits(written, expected):
    assert written.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (written[name].dtype, written[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(written[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), name


def adapter_for(folder, shapes):
    """Returns what it adds to each weight."""
    folder.mkdir()
    generator, tensors, deltas = torch.Generator().manual_seed(0), {}, {}
    for module, (rows, columns) in shapes.items():
        a, b = torch.randn(4, columns, generator=generator) * 0.2, torch.randn(rows, 4, generator=generator) * 0.2
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        deltas[f"{module}.weight"] = (b @ a).numpy()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": list(shapes)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return deltas

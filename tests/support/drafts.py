"""Random multi-token prediction layers for tiny models."""

import json
import shutil

import torch

from support.folders import edit_json, edit_tensors
from support.tools import lasting_folder

QWENS = ("qwen3.5", "qwen3.5-moe", "qwen3-next")
_QWEN_NAMES = ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
_LAYER_NAMES = ("eh_proj", "enorm", "hnorm", "shared_head.norm")


def add_draft(folder, case):
    """A copy of the case's folder with a draft layer, stored as its makers publish it."""
    source = shutil.copytree(folder, lasting_folder() / "drafting")
    config = json.loads((source / "config.json").read_text())
    hidden, generator = config["hidden_size"], torch.Generator().manual_seed(5)
    prefix = "mtp.layers.0." if case in QWENS else f"model.layers.{config['num_hidden_layers']}."

    def add(tensors):
        last = max(int(name.split(".")[2]) for name in tensors if "self_attn.o_proj" in name)
        model, dtype = f"model.layers.{last}.", tensors["model.norm.weight"].dtype
        shapes = {prefix + name.removeprefix(model): each.shape for name, each in tensors.items() if model in name}
        indexer = {name: each for name, each in tensors.items() if name.startswith("model.layers.0.self_attn.indexer")}
        shapes |= {prefix + name.removeprefix("model.layers.0."): each.shape for name, each in indexer.items()}
        projection, *norms = _QWEN_NAMES if case in QWENS else (prefix + name for name in _LAYER_NAMES)
        shapes |= {f"{projection}.weight": (hidden, 2 * hidden), **{f"{name}.weight": (hidden,) for name in norms}}
        tensors |= {name: (torch.randn(shape, generator=generator) * 0.1).to(dtype) for name, shape in shapes.items()}
        if case not in QWENS:
            tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    edit_tensors(source / "model.safetensors", add)
    edit_json(source / "config.json", **{count_key(case): 1})
    return source


def count_key(case):
    return "mtp_num_hidden_layers" if case in QWENS else "num_nextn_predict_layers"

"""Exports of tiny models without their manifests, and ways to edit them that use none of weightcast's code."""

import argparse
import functools
import json
import shutil
from contextlib import contextmanager

import weightcast

from .models import tiny
from .tools import lasting_folder

NAMES = {"yalm": "model.yalm", "opennmt": "model.pt"}
TILED = {"vocab_size": 384, "hidden_size": 256, "num_attention_heads": 8, "head_dim": 64, "intermediate_size": 512}
"""Sizes that every quantised layout takes at tp 2."""


def source_of(case):
    return tiny("llama", num_hidden_layers=1, **TILED) if case == "tiled" else tiny(case)


def foreign_copy(folder, case, target, **options):
    """A fresh copy in `folder`, as if another tool had written it."""
    shutil.copytree(_exported(case, target, json.dumps(options)), folder, dirs_exist_ok=True)
    return folder / NAMES.get(target, "model")


@functools.cache
def _exported(case, target, options):
    folder = lasting_folder()
    weightcast.export(source_of(case).path, folder / NAMES.get(target, "model"), target, **json.loads(options))
    for manifest in folder.rglob("*weightcast.json"):
        manifest.unlink()
    return folder


@contextmanager
def edit_json(file):
    values = json.loads(file.read_text(encoding="utf-8"))
    yield values
    file.write_text(json.dumps(values), encoding="utf-8")


@contextmanager
def edit_safetensors(file):
    """Lend (tensors, metadata)."""
    from safetensors import safe_open
    from safetensors.torch import save

    with safe_open(file, "pt") as opened:
        names, metadata = opened.keys(), opened.metadata() or {}
        tensors = {name: opened.get_tensor(name).clone() for name in names}
    yield tensors, metadata
    file.write_bytes(save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, metadata))


@contextmanager
def edit_torch(file):
    import torch

    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(file)
    yield saved
    torch.save(saved, file)

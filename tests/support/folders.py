"""Copies of Hugging Face folders to spoil, and checks of what weightcast makes of them."""

import json
import shutil

import numpy as np
from safetensors.torch import load_file, save_file

import weightcast
from weightcast.engines.forward import NumpySession

from .cli import run
from .models import IDS, tiny

GONE = object()
"""As a value in `edit_json`: remove the key."""


def copied(tmp_path, case="llama", **config):
    return shutil.copytree(tiny(case, **config).path, tmp_path / "source")


def edit_json(file, **changes):
    values = (json.loads(file.read_text()) if file.exists() else {}) | changes
    file.write_text(json.dumps({key: value for key, value in values.items() if value is not GONE}))


def edit_tensors(file, change):
    """`change` gets the tensors by name, and alters them or returns others."""
    tensors = load_file(file)
    changed = change(tensors)
    tensors = changed if isinstance(changed, dict) else tensors
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file, {"format": "pt"})


def assert_computes(source, expected, ids=IDS, **options):
    """Our own forward pass over the canonical model gives `expected`, so no two-way table takes part."""
    model = source if isinstance(source, weightcast.Model) else weightcast.load(source, **options)
    np.testing.assert_allclose(NumpySession(model).feed(ids, all_logits=True), expected, atol=3e-4, rtol=1e-4)
    return model


def refusal(source, tmp_path, *flags):
    """The message with which an export is refused, having left nothing behind."""
    out = tmp_path / "outputs" / "out"
    out.parent.mkdir(exist_ok=True)
    result = run("export", "hf", source, out, "--quiet", *flags)
    assert result.code == 2, result.err
    assert not list(out.parent.iterdir())
    assert "Traceback" not in result.err
    return result.err

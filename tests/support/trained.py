"""Judging what is read from a trainer's checkpoint by the Hugging Face folder that it was made from."""

import json
import shutil

import numpy as np
from safetensors.torch import load_file

import weightcast

from .cli import run


def weights_in(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def assert_exports(source, base, out, *flags):
    """`export hf` gives the weights that transformers saved in `base`, bit for bit. Returns what it said."""
    import torch

    result = run("export", "hf", source, out, "--json", *flags)
    assert result.code == 0, result.err
    ours, theirs = weights_in(out), weights_in(base)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert ours[name].dtype == expected.dtype and torch.equal(ours[name], expected), name
    return result.err


def assert_computes(source, base, adapter=None, **keywords):
    """The model has the logits of transformers' `base`, with peft's `adapter`."""
    from transformers import AutoModelForCausalLM

    from weightcast.engines.forward import NumpySession

    from .models import IDS, reference_logits

    module = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager").float()
    if adapter:
        import peft

        module = peft.PeftModel.from_pretrained(module, adapter)
    model, expected = weightcast.load(source, **keywords), reference_logits(module, IDS)
    logits = NumpySession(model).feed(IDS)[-1]
    np.testing.assert_allclose(logits[: expected.shape[1]], expected[-1], atol=1e-4)
    return model


def codes(model):
    return [warning.code for warning in model.warnings]


def refusal(source, *flags):
    """The one line with which `inspect` refuses."""
    result = run("inspect", source, *flags)
    assert result.code == 2, result.out
    assert result.err.count("\n") == 1
    return result.err


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / folder.name)


def config_file(base, tmp_path, **changes):
    file = tmp_path / "changed.json"
    file.write_text(json.dumps(json.loads((base / "config.json").read_text()) | changes))
    return file


def run_in_store(model, folder, store, key):
    """The address of a run with one step, which torch saves in this process."""
    import torch.distributed.checkpoint as dcp

    writer = dcp.FileSystemWriter(folder / "step-7", thread_count=3)
    dcp.save({"model": weights_in(model)}, storage_writer=writer, no_dist=True)
    return store.upload(folder / "step-7", f"{key}/step-7").removesuffix("/step-7")


def step_of(tensors, folder):
    """A step that torch's DCP saves in this process."""
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": dict(tensors)}, checkpoint_id=folder, no_dist=True)
    return folder


def written(folder, name="config.json"):
    return json.loads((folder / name).read_text())

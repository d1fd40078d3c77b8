"""Judging a reader by what transformers makes of its export."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import weightcast
from support.models import IDS, reference_logits


def assert_is_model(source, original, out, **options):
    """Exactly the weights of the tiny model `original`, and a config under which they give its logits."""
    report = weightcast.export(source, out, target="hf", **options)
    module = AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager", dtype=torch.float32)
    assert_same_weights(module.state_dict(), original.module.state_dict())
    np.testing.assert_allclose(reference_logits(module, IDS), original.logits(), atol=1e-5)
    return report


def assert_same_weights(*states):
    """No position reads the first two rows of OPT's table."""
    used = [{name: each[2:] if "embed_positions" in name else each for name, each in state.items()} for state in states]
    torch.testing.assert_close(*used, rtol=0, atol=0)


def edit_torch_file(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)

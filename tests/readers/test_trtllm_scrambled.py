"""Checkpoints of NVIDIA's writers, whose ranks hold plain blocks of a fused MLP."""

import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weightcast
from oracles import trtllm
from oracles.trtllm_modelopt import JOBS, modelopt_export
from support.cli import run
from support.exports import edit_json, foreign_copy
from support.models import IDS, tiny

CONVERTER, MODELOPT = {"rotary_embedding_dim": 16}, {"producer": {"name": "modelopt"}}


def marked(case, tp, keys, folder):
    checkpoint = foreign_copy(folder, case, "trtllm", tp=tp)
    with edit_json(checkpoint / "config.json") as config:
        config |= keys
    return checkpoint


def scrambled(case, tp, keys, folder):
    checkpoint = marked(case, tp, keys, folder)
    files = [checkpoint / f"rank{rank}.safetensors" for rank in range(tp)]
    ranks = [{name: tensor.clone() for name, tensor in load_file(file).items()} for file in files]
    for name in (name for name in list(ranks[0]) if ".mlp.fc." in name):
        ups, gates = zip(*(rank[name].chunk(2) for rank in ranks), strict=True)
        for rank, block in zip(ranks, torch.cat(ups + gates).chunk(tp), strict=True):
            rank[name] = block.clone()
    for rank, file in zip(ranks, files, strict=True):
        save_file(rank, file)
    return checkpoint


def assert_holds(checkpoint, source):
    ours, theirs = weightcast.load(checkpoint), weightcast.load(source)
    for name in (name for name in theirs.tensors if name.startswith("layers.")):
        np.testing.assert_array_equal(ours[name].numpy(), theirs[name].numpy(), name)


@pytest.mark.parametrize(("case", "tp", "keys"), [("phi3", 2, CONVERTER), ("phi3", 4, MODELOPT), ("glm", 2, MODELOPT)])
def test_the_blocks_are_joined_as_they_were_cut(case, tp, keys, tmp_path):
    assert_holds(scrambled(case, tp, keys, tmp_path), tiny(case).path)


@pytest.mark.parametrize("name", ["phi3-tp2", "phi3-tp4"])
def test_modelopts_own_ranks(name, tmp_path):
    """It cannot write Phi-3's config without tensorrt_llm, so ours stands in."""
    job = JOBS[name]
    weightcast.export(job.source().path, tmp_path, "trtllm", tp=job.tp, parallel_embedding="vocab")
    for file in modelopt_export(name).glob("rank*"):
        shutil.copy(file, tmp_path)
    with edit_json(tmp_path / "config.json") as config:
        config |= MODELOPT
    assert_holds(tmp_path, job.source().path)


@pytest.mark.parametrize(
    ("case", "tp", "keys"), [("phi3", 1, MODELOPT), ("phi3", 2, {}), ("phimoe", 2, MODELOPT), ("llama", 2, MODELOPT)]
)
def test_sound_checkpoints_are_left_alone(case, tp, keys, tmp_path):
    assert weightcast.verify(marked(case, tp, keys, tmp_path), tiny(case).path).ok


def test_no_engine_is_built_until_it_is_mended(tmp_path):
    checkpoint, mended = scrambled("phi3", 2, CONVERTER, tmp_path), tmp_path / "mended"
    with pytest.raises(weightcast.VerificationError, match="scramble"):
        weightcast.verify(checkpoint, tiny("phi3").path)
    refusal = run("build", checkpoint, tmp_path / "engine", "--dry-run")
    words = shlex.split(re.search("`weightcast (.*)`", refusal.err)[1])
    assert run(*({"SOURCE": checkpoint, "OUT": mended}.get(word, word) for word in words)).code == 0
    assert run("build", mended, tmp_path / "engine", "--dry-run").code == 0
    np.testing.assert_allclose(trtllm.logits(mended, IDS, []), tiny("phi3").logits(), atol=2e-4)

"""The two layouts, and how an export gets on with its neighbours."""

import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from oracles import opennmt
from support.cli import run
from support.models import IDS, tiny

BESIDE = {"m.pt", "m.pt.weightcast.json", "m.yaml", "m.vocab.txt", "m.bpe.model"}


def export(out, *flags, case="llama"):
    return run("export", "opennmt", tiny(case).path, out, *flags)


def names(folder):
    return {file.name for file in folder.iterdir()}


def test_one_file_stores_a_tied_head_once_and_has_true_checksums(tmp_path):
    assert export(tmp_path / "m.pt", "--dtype", "float16", case="llama-tied").code == 0
    assert names(tmp_path) == BESIDE
    assert zipfile.ZipFile(tmp_path / "m.pt").testzip() is None
    checkpoint = torch.load(tmp_path / "m.pt", weights_only=False)
    embedding = checkpoint["model"]["decoder.embeddings.make_embedding.emb_luts.0.weight"]
    assert embedding.data_ptr() == checkpoint["generator"]["weight"].data_ptr()
    assert torch.equal(embedding, tiny("llama-tied").module.lm_head.weight.half())


@pytest.mark.parametrize("shards", [4, 31])
def test_shards_hold_each_tensor_once_and_none_is_empty(tmp_path, shards):
    assert export(tmp_path / "m.pt", "--format", "safetensors", "--shards", shards).code == 0
    files = [f"m.{n:02}.safetensors" for n in range(shards)]
    assert names(tmp_path) == BESIDE | set(files)
    contents = [load_file(tmp_path / name) for name in files]
    assert all(contents)
    assert sum(map(len, contents)) == len(set().union(*contents)) == 31
    assert set(torch.load(tmp_path / "m.pt", weights_only=False)) == {"vocab", "opt"}
    sizes = [(tmp_path / name).stat().st_size for name in files]
    assert shards > 4 or max(sizes) < 1.5 * min(sizes)


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("m.pt", ["--format", "pytorch", "--shards", 2], "use --format safetensors"),
        ("m.pt", ["--shards", 0], "1 or more"),
        ("m.pt", ["--shards", 32], "31 tensors"),
        ("m[1].pt", ["--shards", 1], "by a pattern"),
    ],
)
def test_layouts_that_cannot_work_are_refused(tmp_path, name, flags, cause):
    result = export(tmp_path / name, *flags)
    assert (result.code, names(tmp_path)) == (2, set())
    assert cause in result.err


def test_older_shards_are_refused_or_replaced_as_one_set(tmp_path):
    stale = {"m.07.safetensors", "m.v2.00.safetensors"}
    for name in (*stale, "other.00.safetensors"):
        (tmp_path / name).write_text("old")
    refusal = export(tmp_path / "m.pt", "--shards", 3)
    assert refusal.code == 2
    assert all(name in refusal.err for name in stale)
    assert export(tmp_path / "m.pt", "--shards", 3, "--force").code == 2
    for name in stale:
        (tmp_path / name).unlink()

    assert export(tmp_path / "m.pt", "--shards", 3, "--force", case="qwen2").code == 0
    assert export(tmp_path / "m.pt", "--shards", 1, "--force").code == 0
    assert names(tmp_path) == BESIDE | {"m.00.safetensors", "other.00.safetensors"}
    np.testing.assert_allclose(opennmt.logits(tmp_path / "m.pt", IDS), tiny().logits(), atol=1e-4)
    assert export(tmp_path / "m.pt", "--force").code == 0
    assert names(tmp_path) == BESIDE | {"other.00.safetensors"}


@pytest.mark.parametrize(("first", "second"), [("m.pt", "m.v2.pt"), ("m.v2.pt", "m.pt")])
def test_exports_share_a_folder_unless_the_loader_would_mix_their_shards(tmp_path, first, second):
    assert export(tmp_path / first, "--shards", 1).code == 0
    before = names(tmp_path)
    assert export(tmp_path / second, "--shards", 1, "--force").code == 2
    assert names(tmp_path) == before
    assert export(tmp_path / second).code == export(tmp_path / "m-v2.pt", "--shards", 1).code == 0
    assert names(tmp_path) > before

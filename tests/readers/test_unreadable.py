import pytest
import torch

from support.cli import run


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model_optim_rng.pt"], "Megatron"),
        (["metadata.pkl"], "torchtitan"),
        (["zero_to_fp32.py"], "DeepSpeed"),
    ],
)
def test_folders_are_refused_by_name(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_bytes(b"\0")
    result = run("inspect", tmp_path)
    assert result.code == 2
    assert message in result.err


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(path), "TorchScript"),
        (lambda path: torch.save({"w": torch.ones(2)}, path), "config.json beside it"),
    ],
)
def test_files_are_told_by_their_contents(tmp_path, write, message):
    write(tmp_path / "model.bin")
    result = run("inspect", tmp_path / "model.bin")
    assert result.code == 2
    assert message in result.err

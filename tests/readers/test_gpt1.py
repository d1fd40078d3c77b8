import random

import numpy as np
import pytest

import weightcast
from oracles.layouts import assert_is_model
from support.layouts import write_gpt1
from support.models import tiny
from weightcast import InputError


@pytest.fixture
def source(tmp_path):
    return write_gpt1(tiny("gpt1").module, tmp_path / "source")


@pytest.mark.parametrize(("pieces", "heads"), [(10, 12), (23, 6)])
def test_the_pieces_give_the_original(tmp_path, pieces, heads):
    """With 23 pieces, some tensors span three files."""
    original, overrides = tiny("gpt1", n_head=heads), {} if heads == 12 else {"n_head": heads}
    source = write_gpt1(original.module, tmp_path / "source", pieces)
    report = assert_is_model(source, original, tmp_path / "out", overrides=overrides)
    assert any('overrides={"n_head"' in warning for warning in report.warnings) != bool(overrides)


@pytest.mark.parametrize("name", ["params_4.npy", "params_9.npy", "params_shapes.json"])
def test_a_missing_file_is_named(source, name):
    (source / name).unlink()
    with pytest.raises(InputError, match=name):
        weightcast.load(source)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-4]), "cut short"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda file: np.save(file, np.array([{}], object)), r"holds \|O values"),
        (lambda file: np.save(file, np.load(file).astype(">f4")), "little-endian"),
    ],
)
def test_a_bad_piece_is_named(source, spoil, message):
    spoil(source / "params_3.npy")
    with pytest.raises(InputError, match=rf"params_3\.npy.*{message}"):
        weightcast.load(source)


@pytest.mark.parametrize("text", ["{}", "7", "[[2, 2]]", '[["a"], [1]]', "[null, [1]]"])
def test_malformed_shapes_are_refused(source, text):
    (source / "params_shapes.json").write_text(text)
    with pytest.raises(InputError, match="not a list of shapes"):
        weightcast.load(source)


def test_fuzzed_headers_give_only_our_error(source):
    file, generator, refused = source / "params_0.npy", random.Random(0), 0
    header = file.read_bytes()[:128]
    for _ in range(150):
        data = bytearray(header)
        data[generator.randrange(80)] = generator.choice([generator.randrange(256), *b"(),'-9{"])
        with file.open("r+b") as stream:
            stream.write(data)
        try:
            weightcast.load(source)
        except InputError:
            refused += 1
    assert refused > 100

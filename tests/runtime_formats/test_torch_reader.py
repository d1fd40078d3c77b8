"""Files from the real torch.save, read without torch."""

import argparse
import collections
import io
import os
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from weightcast.common import limits
from weightcast.common.errors import InputError
from weightcast.runtime_formats.torch.reader import Record, read_torch, state_dict
from weightcast.runtime_formats.torch.unpickler import Unpickler
from weightcast.storage.local import LocalLocation
from weightcast.tensors.stored import ByteSource
from weightcast.tensors.tensor import Tensor

both_forms = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


def read(path):
    return read_torch(LocalLocation(path))


def through_file(value, path, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **options)
    return read(path)


def write_zip(path, data, compression=zipfile.ZIP_STORED, **members):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in {"data.pkl": data, **members}.items():
            archive.writestr(f"archive/{name}", contents)
    return path


def views():
    base = torch.randn(7 * 11 * 13, generator=torch.Generator().manual_seed(0))
    matrix, cube = base[100:243].view(11, 13), base.view(7, 11, 13)
    return {
        "offset": matrix,
        "transposed": matrix.T,
        "columns": matrix[2:9, 3:8],
        "transposed columns": matrix[2:9, 3:8].T,
        "every other": matrix[::2, 1::3],
        "one column": matrix[:, 4],
        "repeated rows": matrix[3].expand(5, 13),
        "repeated columns": matrix[:, 3:4].expand(11, 6),
        "repeated value": base[9].expand(6),
        "overlapping": base[:30].unfold(0, 8, 3),
        "permuted": cube.permute(2, 0, 1),
        "transposed stack": cube.transpose(1, 2)[1:5],
        "four axes": cube[:6].view(2, 3, 11, 13).permute(1, 0, 3, 2),
        "scalar": base[77],
        "empty": matrix[:0],
        "parameter": torch.nn.Parameter(matrix[1:]),
    }


@both_forms
def test_views_honour_offsets_and_strides(path, zipped):
    expected = views()
    for name, tensor in through_file(expected, path, zipped).items():
        values = expected[name].detach().numpy()
        np.testing.assert_array_equal(tensor.numpy(), values, name, strict=True)
        if tensor.size > 1:
            np.testing.assert_array_equal(tensor[1:4].numpy(), values[1:4], name)
            np.testing.assert_array_equal(tensor.reshape(tensor.size)[2:].numpy(), values.ravel()[2:], name)
        if tensor.size and values.ndim == 2:
            np.testing.assert_array_equal(tensor[1:4, 1:3].numpy(np.dtype("f2")), values[1:4, 1:3].astype("f2"), name)
            np.testing.assert_array_equal(tensor.T.numpy(), values.T, name)


@both_forms
@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "int64",
        "int32",
        "int8",
        "uint8",
        "uint16",
        "bool",
    ],
)
def test_dtypes_keep_their_bytes(path, zipped, dtype):
    values = torch.arange(15).view(3, 5).to(getattr(torch, dtype))[1:]
    tensor = through_file({"first": torch.ones(3), "w": values}, path, zipped)["w"]
    assert tensor.dtype.name == dtype
    assert tensor.numpy().tobytes() == values.view(torch.uint8).numpy().tobytes()


@both_forms
def test_only_equal_views_are_one_object(path, zipped):
    square = torch.randn(4, 4)
    tree = through_file({"a": square, "b": square.detach(), "turned": square.T, "copy": square.clone()}, path, zipped)
    assert tree["a"] is tree["b"]
    assert len({id(tensor) for tensor in tree.values()}) == 3


class Remote(ByteSource):
    """Has only what every storage has, and counts the requests."""

    def __init__(self, data):
        self.data, self.size, self.name, self.identity, self.requests = data, len(data), "remote", "", 0

    def read_into(self, out, offset):
        self.requests += 1
        out[:] = self.data[offset : offset + len(out)]


@both_forms
def test_any_storage_will_do_and_opening_takes_no_request_for_each_tensor(path, zipped):
    expected = {str(index): torch.randn(5, 7)[:, 2:].T for index in range(100)}
    torch.save(expected, path, _use_new_zipfile_serialization=zipped)
    remote = Remote(path.read_bytes())
    tree = read_torch(argparse.Namespace(open=lambda: remote))
    assert remote.requests < 20
    np.testing.assert_array_equal(tree["57"].numpy(), expected["57"])


def training_state():
    tagged = torch.ones(2)
    tagged.note = "an attribute"
    loop = []
    loop.append(loop)
    return {
        "args": argparse.Namespace(layers=3, held=torch.zeros(5)),
        "plain": [None, True, -5, 70000, 2**70, 1.5, "é\n", b"\xff\0", (1, 2, 3, 4), {3}, torch.Size([2, 3])],
        "odd": [np.arange(3), np.float32(1), collections.deque([1]), range(3), torch.device("cpu"), {(1, 2): 3}, loop],
        "counts": collections.defaultdict(list, a=[1]),
        "model": collections.OrderedDict(w=torch.arange(6.0).view(2, 3).T, tagged=tagged),
    }


@both_forms
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_training_checkpoint_gives_plain_data_and_records(path, zipped, protocol):
    tree = through_file(training_state(), path, zipped, pickle_protocol=protocol)
    assert tree["plain"] == [None, True, -5, 70000, 2**70, 1.5, "é\n", b"\xff\0", (1, 2, 3, 4), [3], (2, 3)]
    assert tree["counts"] == {"a": [1]}
    assert (tree["args"].name, tree["args"].state["layers"]) == ("argparse.Namespace", 3)
    assert {name: tensor.numpy().tolist() for name, tensor in state_dict(tree, "file").items()} == {
        "w": [[0, 3], [1, 4], [2, 5]],
        "tagged": [1, 1],
    }


@both_forms
def test_a_pickle_that_names_os_system_runs_nothing(path, zipped):
    marker = path.with_name("ran")

    class Command:
        def __reduce__(self):
            return os.system, (f"touch {marker}",)

    tree = through_file({"w.weight": Command()}, path, zipped)
    assert isinstance(tree["w.weight"], Record)
    with pytest.raises(InputError, match=r"w\.weight in file is not a plain tensor but a \w+\.system"):
        state_dict(tree, "file")
    assert not marker.exists()


def test_a_pickle_imports_nothing(path):
    assert read(write_zip(path, b"\x80\x02cthis\ns\n.")).name == "this.s"
    assert "this" not in sys.modules


@pytest.mark.parametrize("wrappers", [(), ("state_dict",), ("model",), ("module",), ("model_state_dict", "model")])
@pytest.mark.parametrize(
    "saved",
    [
        "module.model.layers.0.w",
        "_orig_mod.module.module.model.layers.0._checkpoint_wrapped_module.w",
        "_fsdp_wrapped_module.model.layers.0._fsdp_wrapped_module.w",
        "model.model.layers.0.w",
    ],
)
def test_wrappers_and_prefixes_are_removed(path, wrappers, saved):
    tree = {saved: torch.ones(2)}
    for key in wrappers:
        tree = {key: tree, "epoch": 3, "rng": torch.zeros(1)}
    assert list(state_dict(through_file(tree, path), "file")) == ["model.layers.0.w"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"w": torch.ones(2, device="meta")}, "not a plain tensor.*meta"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "not a plain tensor.*sparse"),
        (lambda: {"w": torch._neg_view(torch.ones(2))}, "not a plain tensor"),
        (lambda: {"w": torch.ones(2), "module.w": torch.ones(2)}, "both stand for w"),
        (lambda: torch.nn.Linear(2, 2), r"Linear, not a state dict"),
        (lambda: {"epoch": 1}, "no weights.*epoch"),
        (lambda: {"model": {"language_model": {}}}, "Megatron"),
    ],
)
@both_forms
def test_what_is_no_state_dict_is_refused(path, zipped, make, message):
    with pytest.raises(InputError, match=message):
        state_dict(through_file(make(), path, zipped), "file")


def test_nan_names_the_tensor_and_its_file(path):
    tensor = through_file({"model": {"fc.weight": torch.full((2, 3), torch.nan).T}}, path)["model"]["fc.weight"]
    with pytest.raises(InputError, match=r"Tensor fc\.weight in .*weights\.pt holds NaN"):
        tensor.numpy()


def test_a_file_without_checksums_is_read(path):
    torch.serialization.set_crc32_options(False)
    try:
        assert through_file({"w": torch.ones(2)}, path)["w"].numpy().tolist() == [1, 1]
    finally:
        torch.serialization.set_crc32_options(True)


@both_forms
def test_a_file_cut_short_is_named(path, zipped):
    through_file({"w": torch.ones(1000)}, path, zipped)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"weights\.pt is cut short"):
        read(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "HTML"),
        (lambda path: path.write_text(""), "empty"),
        (lambda path: write_zip(path, b"N.", **{"constants.pkl": b""}), "TorchScript.*state_dict"),
        (lambda path: write_zip(path, b"N.", byteorder="big"), "big-endian"),
        (lambda path: write_zip(path, b"N.", zipfile.ZIP_DEFLATED), "compressed zip"),
    ],
)
def test_other_files_are_refused_by_cause(path, write, message):
    write(path)
    with pytest.raises(InputError, match=message):
        read(path)


UNDER_A_MEMORY_CAP = """
import resource, sys
from weightcast.common.errors import InputError
from weightcast.storage.local import LocalLocation
from weightcast.runtime_formats.torch.reader import read_torch
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
for path in sys.argv[1:]:
    try:
        print(type(read_torch(LocalLocation(path))).__name__)
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap.")
def test_short_pickles_cannot_fill_the_memory(tmp_path):
    doubling = b")" + b"q\0h\0\x86" * 100
    cases = [
        (b"(" * 10**6, "deeper than the limit"),
        (b"})" + b"\x85" * 10**5 + b"Ns.", "deeper than the limit"),
        (b"]" * 10**7, "steps, the limit"),
        (b"\x8e" + (2**40).to_bytes(8, "little"), "above the limit"),
        (b"Nr\xff\xff\xff\x7f.", "NoneType"),
        (b"}" + doubling + b"Ns.", "dict"),
    ]
    paths = [write_zip(tmp_path / f"{index}.pt", data) for index, (data, _) in enumerate(cases)]
    command = [sys.executable, "-c", UNDER_A_MEMORY_CAP, *paths]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, (_, expected) in zip(lines, cases, strict=True):
        assert expected in line


def test_late_nesting_is_read_up_to_the_limit(path):
    at_the_limit = b"(" + b"N" * 30_000 + b"\x85" * (limits.PICKLE_DEPTH - 1)
    assert len(read(write_zip(path, at_the_limit + b"t."))) == 30_000
    with pytest.raises(InputError, match="deeper than the limit"):
        read(write_zip(path, at_the_limit + b"\x85t."))


def test_steps_are_read_up_to_the_limit(path, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_STEPS", 30_000)
    assert len(read(write_zip(path, b"(" + b"N" * 29_997 + b"t."))) == 29_997
    with pytest.raises(InputError, match="over 30,000 steps"):
        read(write_zip(path, b"(" + b"N" * 29_998 + b"t."))


@pytest.mark.parametrize("step", [b"N", b"ca\nb\n", b"U\1a"], ids=["plain", "lines", "string"])
def test_every_byte_of_a_pickle_counts_towards_its_size(monkeypatch, step):
    monkeypatch.setattr(limits, "PICKLE_BYTES", 100)
    with pytest.raises(InputError, match=r"pickle size of .* above the limit"):
        Unpickler(io.BytesIO(step * 101 + b"."), "file").load()


@pytest.mark.parametrize(("limit", "message"), [("PICKLE_BYTES", "pickle size"), ("TENSORS", "tensor count")])
def test_sizes_are_checked_before_parsing(path, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 20)
    with pytest.raises(InputError, match=f"{message} of .* above the limit"):
        through_file({str(index): torch.ones(1) for index in range(21)}, path)


@pytest.mark.parametrize("form", ["zip", "pickle in a zip", "legacy"])
def test_fuzzed_files_give_only_our_error(path, form):
    torch.save(training_state(), path, _use_new_zipfile_serialization=form != "legacy")
    original, members = path.read_bytes(), {}
    if form == "pickle in a zip":  # Otherwise the checksum would stop nearly every change to the pickle.
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        original = members.pop("data.pkl")
    generator, outcomes = random.Random(0), collections.Counter()
    for _ in range(500):
        data = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            at, other = generator.randrange(len(data)), generator.randrange(len(data))
            data[at : at + generator.choice([1, 1, 1, 4])] = generator.choice(
                [generator.randbytes(1), data[other : other + 1], b"\xff" * 4, b"\0"]
            )
        write_zip(path, bytes(data), **members) if members else path.write_bytes(data)
        try:
            for tensor in state_dict(read(path), "file").values():
                assert isinstance(tensor, Tensor)
                tensor.read_into(np.empty((min(tensor.rows, 9), min(tensor.columns, 9)), tensor.dtype))
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 10

"""Files planned by our writer, read by torch and by zipfile."""

import zipfile
import zlib
from argparse import Namespace

import numpy as np
import torch

from weightcast.runtime_formats.plan import Late
from weightcast.runtime_formats.torch.writer import torch_file
from weightcast.tensors.compose import from_array, zeros
from weightcast.tensors.dtypes import BF16, F16, F32
from weightcast.tensors.tensor import Tensor

VALUES = np.arange(30, dtype=F32).reshape(5, 2, 3)


def write(path, tree):
    """A tensor above 4 GiB is left as a hole."""
    file = torch_file(path.name, tree)
    contents = [
        (part.numpy().tobytes() if part.nbytes < 2**32 else b"") if isinstance(part, Tensor) else part
        for part in file.segments
    ]
    checksums = [0 if isinstance(part, Late) else zlib.crc32(part) for part in contents]
    with path.open("wb") as out:
        for offset, part in zip(file.offsets, contents, strict=False):
            out.seek(offset)
            out.write(part.fill(checksums) if isinstance(part, Late) else part)
    assert path.stat().st_size == file.size


def test_the_safe_loader_reads_every_kind_of_value(tmp_path):
    plain = {"text": ["é", "\0", ""], "numbers": (2**40, -1, 0.1), "flags": [True, None]}
    tensors = {dtype.name: from_array(VALUES.astype(dtype)) for dtype in (F32, F16, BF16)}
    write(tmp_path / "m.pt", {"plain": plain, "opt": Namespace(a=[0.0]), "tensors": tensors})
    with torch.serialization.safe_globals([Namespace]):
        loaded = torch.load(tmp_path / "m.pt", weights_only=True, mmap=True)
    assert (loaded["plain"], loaded["opt"]) == (plain, Namespace(a=[0.0]))
    for name in tensors:
        tensor = loaded["tensors"][name]
        assert (tensor.dtype, tensor.data_ptr() % 64) == (getattr(torch, name), 0)
        assert tensor.tolist() == VALUES.tolist()
    assert zipfile.ZipFile(tmp_path / "m.pt").testzip() is None


def test_a_tensor_above_4_gib_and_one_after_it(tmp_path):
    shape = (2**16 + 1, 2**15)
    write(tmp_path / "m.pt", {"huge": zeros(shape, F16), "after": from_array(VALUES)})
    loaded = torch.load(tmp_path / "m.pt", mmap=True)
    assert (loaded["huge"].shape, loaded["after"].tolist()) == (shape, VALUES.tolist())
    with zipfile.ZipFile(tmp_path / "m.pt") as archive:
        assert archive.getinfo("archive/data/0").file_size == 2**32 + 2**16
        assert archive.read("archive/data/1") == VALUES.tobytes()

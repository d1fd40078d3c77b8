"""Reading a local file, by the short way for long reads and by the general way."""

import random

import pytest

from weightcast.common.errors import StorageError
from weightcast.storage.local import LocalFile

DATA = random.Random(0).randbytes(3 * LocalFile.block_bytes)


@pytest.mark.parametrize("size", [10, 2 * LocalFile.block_bytes, 2**62])
def test_a_read_gives_the_bytes_or_notices_a_change(tmp_path, size):
    (path := tmp_path / "file").write_bytes(DATA)
    file = LocalFile(path)
    for offset in (0, 5, len(DATA) - 3, len(DATA) + 3):
        assert file.read(offset, size) == DATA[offset : offset + size]
    path.write_bytes(DATA + b"more")
    with pytest.raises(StorageError, match="changed while it was being read"):
        file.read(5, size)

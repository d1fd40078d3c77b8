"""Where the pickle and the storages lie inside a torch file."""

from __future__ import annotations

import struct
import zipfile

from ...common import limits
from ...common.errors import InputError, damaged
from ...tensors.dtypes import Array
from ...tensors.stored import ByteSource, Stream

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class _DirectoryStream(Stream):
    """zipfile reads the directory in one call and trusts its size, so this is where the limits apply."""

    def read(self, size: int = -1) -> bytes:
        limits.within(f"The size of the directory of {self.source.name}", size, limits.HEADER_BYTES)
        data = super().read(size) or b""
        limits.within(f"The tensor count of {self.source.name}", data.count(b"PK\x01\x02"), limits.TENSORS)
        return data


class Span(ByteSource):
    """A stretch of a file: one storage. `start` is filled in once it is known."""

    def __init__(self, file: ByteSource, size: int) -> None:
        self.file, self.size = file, size
        self.name, self.identity, self.block_bytes = file.name, file.identity, file.block_bytes
        self.start = 0

    def locate(self) -> int:
        return self.start

    def read_into(self, out: memoryview, offset: int) -> None:
        self.file.read_into(out, self.locate() + offset)

    def read_rows(self, out: Array, offset: int, stride: int) -> None:
        self.file.read_rows(out, self.locate() + offset, stride)


class Member(Span):
    """A file in a zip. Its start is looked up on first use, since on S3 that costs a request for each tensor."""

    def __init__(self, file: ByteSource, entry: zipfile.ZipInfo) -> None:
        super().__init__(file, entry.file_size)
        self.header, self.crc = entry.header_offset, entry.CRC
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
            raise InputError(
                f"{file.name} is a compressed zip, which cannot be read in pieces. If it is an archive of a model's "
                "files, unpack it. If torch can load it, save it again with torch.save."
            )
        if not 0 <= self.header <= file.size - self.size - _LOCAL_HEADER.size:
            raise damaged(file.name, f"{entry.filename} lies outside the file")

    def locate(self) -> int:
        if not self.start:
            # The lengths differ from the directory's: torch pads the local header to align the data.
            magic, name_length, extra_length = _LOCAL_HEADER.unpack(self.file.read(self.header, _LOCAL_HEADER.size))
            start = self.header + _LOCAL_HEADER.size + name_length + extra_length
            if magic != ZIP_MAGIC or start + self.size > self.file.size:
                raise damaged(self.name, f"its directory points to byte {self.header:,}, where no member starts")
            self.start = start
        return self.start


def zip_entries(file: ByteSource) -> dict[str, zipfile.ZipInfo]:
    """The members below the top folder, whose own name is arbitrary."""
    try:
        with zipfile.ZipFile(_DirectoryStream(file)) as archive:
            return {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error):
        cause = f"its {file.size:,} bytes do not end in a zip directory"
        raise damaged(file.name, cause, "cut short or damaged") from None

"""A file in memory that counts what is read from it."""

from weightcast.tensors.stored import ByteSource, Stored


class CountingSource(ByteSource):
    def __init__(self, data, block_bytes=512):
        self.data, self.block_bytes = data, block_bytes
        self.name, self.size, self.identity = "counted.bin", len(data), "1"
        self.reads = []

    def read_into(self, out, offset):
        self.reads.append(len(out))
        out[:] = self.data[offset : offset + len(out)]


def stored(values, block_bytes=512):
    """`values` as a tensor at an odd offset of such a file."""
    return Stored(CountingSource(b"pad" + values.tobytes(), block_bytes), 3, values.shape, values.dtype, "w")

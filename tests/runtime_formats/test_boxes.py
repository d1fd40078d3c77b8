"""Tensors in boxes, and the metadata that lists them."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.dcp_metadata import large_metadata
from weightcast.common.errors import InputError
from weightcast.runtime_formats.trainers.boxes import from_parts
from weightcast.runtime_formats.trainers.dcp.metadata import Metadata
from weightcast.runtime_formats.trainers.dcp.records import MetadataUnpickler
from weightcast.storage.local import LocalLocation
from weightcast.tensors.compose import from_array


@settings(max_examples=100)
@given(st.lists(st.integers(1, 6), max_size=4), st.randoms())
def test_any_rectangle_of_any_tiling(shape, random):
    whole = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    edges = [sorted([0, size, *(random.randint(0, size) for _ in range(2))]) for size in shape]
    boxes = list(itertools.product(*map(itertools.pairwise, edges)))
    random.shuffle(boxes)
    parts = [(tuple(low for low, _ in box), from_array(whole[(*(slice(*ends) for ends in box), ...)])) for box in boxes]
    tensor = from_parts(parts, tuple(shape), "Tensor t")
    matrix = whole.reshape(tensor.rows, tensor.columns)
    row, column = random.randrange(tensor.rows), random.randrange(tensor.columns)
    out = np.empty((random.randint(1, tensor.rows - row), random.randint(1, tensor.columns - column)), "f4")
    tensor.read_into(out, row, column)
    assert (out == matrix[row : row + out.shape[0], column : column + out.shape[1]]).all()


def test_an_overlap_does_not_make_up_for_a_gap():
    part = from_array(np.zeros((2, 2), "f4"))
    with pytest.raises(InputError, match=r"overlap at \[1, 0\]"):
        from_parts([((0, 0), part), ((1, 0), part)], (4, 2), "Tensor t")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_metadata_reads_as_torch_reads_it(protocol, tmp_path):
    """Many frames, offsets beyond 32 bits, and objects that are referred to twice."""
    theirs = large_metadata(layers=1, ranks=64)
    theirs.storage_meta = [each.chunks[5] for each in theirs.state_dict_metadata.values()] + [*theirs.storage_data][::7]
    for place in list(theirs.storage_data.values())[::3]:
        place.offset += 2**33
    (tmp_path / "m").write_bytes(pickle.dumps(theirs, protocol))
    ours = Metadata()
    ours.add(LocalLocation(tmp_path / "m"))
    expected = {
        (index.fqn, tuple(index.offset)): (place.relative_path, place.offset, place.length)
        for index, place in theirs.storage_data.items()
        if index.fqn.startswith("model.")
    }
    assert {(name, box.corner): item for name, e in ours.tensors.items() for box, item in e.items.items()} == expected
    for name, entry in ours.tensors.items():
        chunks = theirs.state_dict_metadata[name].chunks
        assert list(entry.items) == [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in chunks]


def test_a_box_takes_few_steps():
    """The limit on steps would refuse a large run if pickle's spelling were no longer recognised."""
    metadata = large_metadata(layers=1, ranks=128)
    unpickler = MetadataUnpickler(pickle.dumps(metadata), "m", bool)
    unpickler._most_steps = 3 * len(metadata.storage_data)
    assert len(unpickler.load().state["storage_data"]) == len(metadata.storage_data)

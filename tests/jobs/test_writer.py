"""The writer gives a plan's bytes however it is cut and scheduled."""

import zlib

import numpy as np
import pytest
import safetensors.numpy

from support.bytes import stored
from weightcast.jobs import container, pieces, threads
from weightcast.jobs.destinations.local import LocalDestination
from weightcast.jobs.writer import write
from weightcast.runtime_formats.manifest import Input, Job, Manifest
from weightcast.runtime_formats.plan import Late, OutputFile, Plan
from weightcast.runtime_formats.safetensors import safetensors_file
from weightcast.tensors.compose import split
from weightcast.tensors.dtypes import F16

VALUES = np.random.default_rng(0).standard_normal((700, 132)).astype("f4")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 32 << 10)
    monkeypatch.setattr(pieces, "SPAN_UNIT", 4096)


def written(files, out, workers=2, can_patch=True):
    plan, destination = Plan(files, usage=lambda path: []), LocalDestination(out, single_file=False)
    destination.can_patch = can_patch
    destination.check(plan, False, [])
    manifest = Manifest(
        tool_version="0", job=Job("test", {}, Input(None, None), None, None, {}, ()), warnings=(), files=()
    )
    records = write(plan, destination, manifest, schedule=threads.on_threads(workers)).files
    contents = {record.name: (out / record.name).read_bytes() for record in records}
    for record in records:
        assert (record.size, record.crc32) == (len(contents[record.name]), f"{zlib.crc32(contents[record.name]):08x}")
    return contents


@pytest.mark.parametrize("workers", [1, 5])
def test_ranks_are_written_in_one_pass(tmp_path, workers):
    whole, by_columns, by_rows = sources = [stored(VALUES + i) for i in range(3)]
    ranks = [
        {"whole": whole, "columns": columns.astype(F16), "rows": rows.astype(F16)}
        for columns, rows in zip(split(by_columns, 4, axis=1), split(by_rows, 4), strict=True)
    ]
    files = [safetensors_file(f"rank{i}", rank, lockstep="stage") for i, rank in enumerate(ranks)]
    contents = written(files, tmp_path / "out", workers)
    for rank in range(4):
        tensors = safetensors.numpy.load(contents[f"rank{rank}"])
        assert np.array_equal(tensors["whole"], VALUES)
        assert np.array_equal(tensors["columns"], np.split(VALUES + 1, 4, axis=1)[rank].astype("f2"))
        assert np.array_equal(tensors["rows"], np.split(VALUES + 2, 4)[rank].astype("f2"))
    for source in sources:  # Only the row that two pieces share is read twice.
        assert source.nbytes <= sum(source.source.reads) < 1.07 * source.nbytes


@pytest.mark.parametrize("can_patch", [True, False])
def test_late_segments_see_checksums(tmp_path, can_patch):
    late = Late(4, lambda checksums: checksums[2].to_bytes(4, "little"))
    segments = [b"odd", late, stored(VALUES).T, b"", late, b"x" * 50_000]
    contents = written([OutputFile("a", segments), OutputFile("empty", [b""])], tmp_path / "out", can_patch=can_patch)
    checksum = zlib.crc32(VALUES.T.tobytes()).to_bytes(4, "little")
    assert contents == {"a": b"odd" + checksum + VALUES.T.tobytes() + checksum + b"x" * 50_000, "empty": b""}


def test_lockstep_files_may_differ_in_size(tmp_path):
    files = [OutputFile(f"f{rows}", [stored(VALUES[:rows])], "both") for rows in (3, 700)]
    assert written(files, tmp_path / "out") == {"f3": VALUES[:3].tobytes(), "f700": VALUES.tobytes()}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8),
        ({"cpu.max": "150000 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000", "memory.max": str(64 << 20)}, 2),
        ({"memberships": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": str(96 << 20)}, 3),
        ({"memberships": "0::/job", "job/cpu.max": "100000 100000", "other/memory.max": "1"}, 3),
        ({"memberships": "4:memory:/job\n1:cpu,cpuacct:/", "memory/job/memory.limit_in_bytes": str(64 << 20)}, 2),
    ],
)
def test_default_threads_follow_the_container(tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(container, "CGROUP", tmp_path)
    monkeypatch.setattr(container, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(container.os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert threads.default_threads(8 << 20) == expected

"""A trainer's run on S3."""

import pytest

import weightcast
from support.sources import files_of, payload
from support.trained import run_in_store
from weightcast.common.errors import StorageError
from weightcast.jobs.pieces import Piece


def test_a_run_is_read_from_the_store_and_resumed(store, proxy, large, large_in_store, key, tmp_path, monkeypatch):
    weightcast.export(large, tmp_path / "local", "trtllm", tp=2)
    run, written, write = run_in_store(large, tmp_path / "run", store, key), [], Piece.write

    def fails_after_the_first(piece, sink):
        if piece.offset:
            raise StorageError("The network is down.")
        return write(piece, sink)

    monkeypatch.setattr(Piece, "write", fails_after_the_first)
    arguments = {"config": large_in_store, "tp": 2, "threads": 1}
    with pytest.raises(StorageError):
        weightcast.export(run, tmp_path / "out", "trtllm", **arguments)
    monkeypatch.setattr(Piece, "write", lambda piece, sink: written.append(piece.offset) or write(piece, sink))
    report = weightcast.export(run, tmp_path / "out", "trtllm", **arguments)
    assert payload(files_of(tmp_path / "out")) == payload(files_of(tmp_path / "local"))
    assert any(f"{run}/step-7" in warning for warning in report.warnings)
    assert written[0] > 0  # The first piece of the ranks was kept.

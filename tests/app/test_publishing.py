"""An output is old, new or visibly absent, and --force replaces only an earlier export."""

import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys

import pytest

import weightcast
from support.cli import run
from support.models import tiny
from weightcast.jobs import pieces
from weightcast.storage import disk

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's processes and mounts")
OUTPUTS = {
    "folder": ("trtllm", "out", {"tp": 2}),
    "empty folder": ("trtllm", "empty", {"tp": 2}),
    "siblings": ("opennmt", "model.pt", {"format": "safetensors", "shards": 2}),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 256 << 10)
    monkeypatch.setattr(pieces, "SPAN_UNIT", 4096)


@pytest.fixture(params=OUTPUTS)
def export(request, tmp_path):
    """Exports to one place of each kind, below `tmp_path`."""
    target, name, options = OUTPUTS[request.param]
    (tmp_path / "empty").mkdir()

    def export(seed=0, **more):
        return weightcast.export(tiny(seed=seed).path, tmp_path / name, target, **options | more)

    return export


def contents(folder, hidden=True):
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    wanted = {name: path for name, path in files.items() if hidden or "weightcast-partial" not in name}
    return {name: path.read_bytes() if path.is_file() else None for name, path in wanted.items()}


def interrupt(done, total):
    if done > total / 2:
        raise KeyboardInterrupt


def test_an_existing_output_needs_force(export, tmp_path):
    export()
    old = contents(tmp_path)
    with pytest.raises(weightcast.InputError, match=r"already holds an export\. Add force=True"):
        export(seed=1)
    assert contents(tmp_path) == old
    export(seed=1, force=True)
    assert contents(tmp_path).keys() == old.keys()
    assert contents(tmp_path) != old


def test_an_interrupted_export_keeps_the_old_one_and_resumes(export, tmp_path):
    export(seed=1)
    unbroken = contents(tmp_path)
    export(force=True)
    old = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        export(seed=1, force=True, progress=interrupt)
    assert contents(tmp_path, hidden=False) == old
    calls = []
    export(seed=1, force=True, progress=lambda done, total: calls.append(done / total))
    assert 0.5 < calls[0] < 1
    assert contents(tmp_path) == unbroken


def test_staged_bytes_that_were_lost_are_written_again(export, tmp_path):
    export()
    unbroken = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        export(force=True, progress=interrupt)
    for file in tmp_path.glob("**/*weightcast-partial/new/*"):
        os.truncate(file, file.stat().st_size // 8)
    export(force=True)
    assert contents(tmp_path) == unbroken


def test_a_changed_source_starts_afresh(tmp_path):
    source = shutil.copytree(tiny().path, tmp_path / "source")
    with pytest.raises(KeyboardInterrupt):
        weightcast.export(source, tmp_path / "out", "trtllm", progress=interrupt)
    shutil.copyfile(tiny(seed=1).path / "model.safetensors", source / "model.safetensors")
    resumed = weightcast.export(source, tmp_path / "out", "trtllm")
    assert resumed.files == weightcast.export(tiny(seed=1).path, tmp_path / "direct", "trtllm").files


def test_a_source_that_changes_midway_fails_the_export(tmp_path):
    source = shutil.copytree(tiny().path, tmp_path / "source")
    with pytest.raises(weightcast.StorageError, match=r"model.safetensors changed while"):
        weightcast.export(source, tmp_path / "o", "trtllm", progress=lambda *_: os.utime(source / "model.safetensors"))
    assert not (tmp_path / "o").exists()


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_each_step_of_publishing(export, tmp_path):
    export(seed=1)
    new = contents(tmp_path)
    export(force=True)
    old = contents(tmp_path)
    for fatal in itertools.count(1):
        if (child := os.fork()) == 0:
            steps = itertools.count(1)
            sys.addaudithook(
                lambda event, _: event in ("os.rename", "os.remove") and next(steps) == fatal and os._exit(9)  # noqa: B023
            )
            try:
                export(seed=1, force=True)
            finally:
                os._exit(0)
        survived = os.waitpid(child, 0)[1] == 0
        seen = contents(tmp_path, hidden=False)
        absent = not any(name.endswith(("/config.json", "model.pt")) for name in seen)
        assert absent or seen in (old, new), fatal
        export(seed=1, force=True)
        assert contents(tmp_path) == new
        if survived:
            break
        export(force=True)
    assert fatal > 5


def test_a_second_job_on_one_output_is_turned_away(export, tmp_path):
    def meanwhile(done, total):
        if done == total:
            with pytest.raises(weightcast.StorageError, match="Another job is writing"):
                export(seed=1, force=True)

    first = export(progress=meanwhile)
    assert export(skip_unchanged=True).files == first.files


def test_a_full_disk_leaves_the_old_output_and_nothing_else(export, tmp_path, monkeypatch):
    export()
    old, write_at = contents(tmp_path), disk.write_at

    def until_full(descriptor, data, offset):
        if offset > 500_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_at(descriptor, data, offset)

    monkeypatch.setattr(disk, "write_at", until_full)
    with pytest.raises(weightcast.StorageError, match=r"No space left on device\. Free some room"):
        export(seed=1, force=True)
    assert contents(tmp_path) == old


def test_free_space_is_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(9e9, 9e9, 1e6))
    assert "has only 1 MB free" in run("export", "trtllm", tiny().path, tmp_path / "a" / "b", "--dry-run").err
    result = run("export", "trtllm", tiny().path, tmp_path / "a" / "b")
    assert (result.code, contents(tmp_path)) == (1, {})
    assert "has only 1 MB free" in result.err


def test_a_volume_without_direct_io_gives_the_same_bytes(tmp_path, monkeypatch):
    direct, real_open = weightcast.export(tiny().path, tmp_path / "direct", "trtllm"), os.open

    def no_direct(path, flags, *rest, **more):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest, **more)

    monkeypatch.setattr(os, "open", no_direct)
    monkeypatch.delattr(os, "preadv", raising=False)
    assert weightcast.export(tiny().path, tmp_path / "buffered", "trtllm").files == direct.files
    assert contents(tmp_path / "buffered") == contents(tmp_path / "direct")


def test_a_mount_that_cannot_rename_is_named(tmp_path, monkeypatch):
    def no_rename(source, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "rename", no_rename)
    with pytest.raises(weightcast.InputError, match=r"cannot seek or rename.*s3://"):
        weightcast.export(tiny().path, tmp_path / "out", "trtllm")
    assert contents(tmp_path) == {}


def test_force_spares_other_files(tmp_path):
    weightcast.export(tiny().path, tmp_path / "out", "trtllm")
    for file in ("out/notes.txt", "model.yalm"):
        (tmp_path / file).write_text("mine")
    before = contents(tmp_path)
    for target, out, culprit in [
        ("trtllm", "out", "notes.txt"),
        ("trtllm", "", "model.yalm"),
        ("trtllm", "model.yalm", "is a file"),
        ("yalm", "model.yalm", "no earlier export"),
        ("yalm", "out", "is a folder"),
    ]:
        result = run("export", target, tiny().path, tmp_path / out, "--force")
        assert result.code == 2
        assert culprit in result.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("target", "name"), [("hf", "out"), ("yalm", "model.yalm")])
def test_force_spares_an_export_that_is_the_source(tmp_path, target, name):
    weightcast.export(tiny().path, tmp_path / name, target)
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(weightcast.InputError, match="source, which is never written to"):
        weightcast.export(tmp_path / "link" / name, tmp_path / name, target, force=True)


def test_fewer_ranks_leave_none_of_the_old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for tp in (4, 1):
        weightcast.export(tiny().path, ".", "trtllm", tp=tp, force=True)
    assert [name for name in os.listdir() if name.startswith("rank")] == ["rank0.safetensors"]


@linux
def test_the_umask_is_honoured(export, tmp_path):
    previous = os.umask(0o027)
    try:
        export()
    finally:
        os.umask(previous)
    made = [path for path in tmp_path.rglob("*") if path.name != "empty"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} - {0o750} == {0o640}


@linux
def test_a_bind_mount_is_filled_and_replaced_in_place(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private mounts")
    for name in ("volume", "mounted here"):
        (tmp_path / name).mkdir()
    export = '"$0" -m weightcast export trtllm "$1" "mounted here"'
    script = f'mount --bind volume "mounted here" && {export} --tp 2 && {export} --force'
    subprocess.run(["unshare", "-rm", "sh", "-c", script, sys.executable, tiny().path], cwd=tmp_path, check=True)
    assert weightcast.verify(tmp_path / "volume").ok
    assert sorted(os.listdir(tmp_path)) == ["mounted here", "volume"]


def test_only_the_same_job_is_skipped(tmp_path):
    source = shutil.copytree(tiny().path, tmp_path / "source")

    def status(**options):
        return weightcast.export(source, tmp_path / "out", "trtllm", force=True, skip_unchanged=True, **options).status

    assert [status(), status(), status(dtype="float32"), status(tp=2)] == ["written", "skipped", "skipped", "written"]
    os.utime(source / "model.safetensors")
    assert [status(tp=2), status(tp=2)] == ["written", "skipped"]
    os.truncate(tmp_path / "out" / "rank1.safetensors", 100)
    assert status(tp=2) == "written"

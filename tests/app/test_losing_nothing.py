"""Nothing of the user's is lost, and a changed source is never taken for the old one."""

import errno
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import weightcast
from support.cli import run
from support.sources import files_of, payload, plain_llama
from weightcast.jobs import pieces

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's processes, modes and mounts")
STORED = Path(__file__).parents[1] / "stable" / "version-1"
OUTPUTS = {
    "folder": ("trtllm", "out", {"tp": 2}),
    "siblings": ("opennmt", "out/model.pt", {"format": "safetensors", "shards": 2}),
}
outputs = pytest.mark.parametrize(("target", "out", "options"), OUTPUTS.values(), ids=OUTPUTS)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16 << 10)
    monkeypatch.setattr(pieces, "SPAN_UNIT", 4096)
    monkeypatch.setattr("weightcast.tensors.stored.ByteSource.block_bytes", 4096)
    monkeypatch.chdir(tmp_path)
    plain_llama(tmp_path / "source")


def recipe(*lines, target="trtllm", out="out"):
    Path("recipe.toml").write_text(
        "\n".join([f'source = "source"\n[[export]]\ntarget = "{target}"\nout = "{out}"', *lines])
    )
    return "recipe.toml"


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in (Path(folder), *Path(folder).iterdir())}


def killed_at(step, action):
    """Whether the action was killed, just before its so-manyth rename or removal."""
    if (child := os.fork()) == 0:
        steps = itertools.count(1)
        sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and next(steps) == step and os._exit(9))
        try:
            action()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.parametrize(
    "name", ["model.my-lora.safetensors", "model.ft_step_100.00.safetensors", "model.07.safetensors"]
)
def test_a_file_that_the_loader_would_mix_in_is_refused_by_name(name):
    sharded = 'format = "safetensors"', "shards = 2"
    weightcast.apply(recipe(*sharded, target="opennmt", out="out/model.pt"))
    Path("out", name).write_text("mine")
    before = files_of("out")
    changed = recipe(*sharded, 'dtype = "fp32"', target="opennmt", out="out/model.pt")
    for result in (run("apply", changed), run("apply", changed, "--force")):
        assert result.code == 2 and f"would mix in {name}" in result.err
    assert files_of("out") == before


def test_a_copied_manifest_gives_no_right_to_the_files_that_it_lists():
    weightcast.export("source", "a.yalm", "yalm")
    shutil.copy("a.yalm.weightcast.json", "b.yalm.weightcast.json")
    assert run("export", "yalm", "source", "b.yalm", "--force").code == 2
    assert os.path.exists("a.yalm")


def test_a_folder_under_a_listed_name_is_the_users():
    weightcast.export("source", "out", "trtllm")
    os.remove("out/config.json")
    os.makedirs("out/config.json/mine")
    assert "holds config.json" in run("export", "trtllm", "source", "out", "--force").err


def test_subfolders_are_replaced_file_by_file():
    os.mkdir("source/docs")
    Path("source/docs/card.md").write_text("card")
    for _ in range(2):
        weightcast.export("source", "out", "hf", include=["docs/*"], force=True)
    Path("out/docs/mine.md").write_text("mine")
    assert "docs/mine.md" in run("export", "hf", "source", "out", "--force").err
    os.remove("out/docs/mine.md")
    weightcast.export("source", "out", "hf", force=True)
    assert not os.path.exists("out/docs")


@pytest.mark.parametrize("manifest", sorted(STORED.glob("*/*weightcast.json")), ids=lambda path: path.parent.name)
def test_an_export_of_the_first_release_can_be_replaced(manifest):
    shutil.copytree(manifest.parent, "old")
    out = Path("old", manifest.name.removesuffix("weightcast.json").rstrip("."))
    assert weightcast.export("source", out, json.loads(manifest.read_text())["job"]["target"], force=True).files


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
@outputs
def test_after_a_kill_a_dry_run_changes_nothing_and_no_run_takes_a_users_file(target, out, options):
    def export(**more):
        return weightcast.export("source", out, target, force=True, **options | more)

    export(dtype="fp32")
    new = files_of("out")
    for step in itertools.count(1):
        export()
        if not killed_at(step, lambda: export(dtype="fp32")):
            break
        finished = all(files_of("out").get(name) == data for name, data in new.items())
        before = files_of(".")
        assert export(dry_run=True).status == "planned" and files_of(".") == before
        if os.path.isdir("out"):
            Path("out/notes.txt").write_text("mine")
            run("export", target, "source", out)
            assert Path("out/notes.txt").read_text() == "mine"
            os.remove("out/notes.txt")
            assert not finished or files_of("out") == new
    assert step > 5


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_output_made_anew_after_a_kill_is_not_overwritten():
    for step in itertools.count(1):
        weightcast.export("source", "out", "trtllm", force=True)
        assert killed_at(step, lambda: weightcast.export("source", "out", "trtllm", tp=2, force=True))
        if not os.path.exists("out"):
            break
    os.mkdir("out")
    Path("out/notes.txt").write_text("mine")
    assert "has been put there since" in run("export", "trtllm", "source", "out", "--force").err
    os.rename("out", "mine")
    assert "already holds an export" in run("export", "trtllm", "source", "out").err


def test_a_file_added_during_the_job_costs_neither_the_file_nor_the_work():
    weightcast.export("source", "out", "trtllm")
    with pytest.raises(weightcast.InputError, match=r"notes\.txt"):
        weightcast.export("source", "out", "trtllm", force=True, progress=lambda *_: Path("out/notes.txt").touch())
    os.remove("out/notes.txt")
    seen = []
    weightcast.export("source", "out", "trtllm", force=True, progress=lambda done, total: seen.append(done / total))
    assert seen == [1]


@linux
@pytest.mark.parametrize(("target", "name"), [("hf", ""), ("yalm", "model.yalm")])
def test_a_read_only_mount_of_the_output_is_known_for_the_source(target, name):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private mounts")
    weightcast.export("source", f"out/{name}", target)
    before = files_of("out")
    export = f'"$0" -m weightcast export {target} view/{name} out/{name} --force'
    script = f"mkdir view && mount --bind -o ro out view && {export}"
    result = subprocess.run(["unshare", "-rm", "sh", "-c", script, sys.executable], capture_output=True, text=True)
    assert result.returncode == 2 and "never written to" in result.stderr and files_of("out") == before


def test_a_source_of_hard_links_to_the_output_survives_it():
    weightcast.export("source", "out", "hf")
    before = files_of(shutil.copytree("out", "links", copy_function=os.link))
    weightcast.export("links", "out", "hf", dtype="fp32", force=True)
    assert files_of("links") == before != files_of("out")


@linux
@outputs
def test_force_keeps_modes_also_while_staging(target, out, options):
    weightcast.export("source", out, target)
    for file in Path("out").iterdir():
        file.chmod(0o640 if file.name.endswith("weightcast.json") else 0o600)
    os.chmod("out", 0o2750)
    before, staged = modes("out"), set()

    def look(done, total):
        staged.update(file.stat().st_mode & 0o007 for file in Path().glob("**/*-partial/new/*"))

    weightcast.export("source", out, target, force=True, progress=look, **options)
    assert staged == {0} and modes("out") == {name: before.get(name, 0o600) for name in modes("out")}


def test_force_keeps_what_the_system_put_there():
    weightcast.export("source", "out", "trtllm")
    os.mkdir("out/lost+found")
    for name in ("lost+found/#1234", ".DS_Store"):
        Path("out", name).write_text("kept")
    weightcast.export("source", "out", "trtllm", tp=2, force=True)
    assert files_of("out")["lost+found/#1234"] == files_of("out")[".DS_Store"] == b"kept"


def test_a_mount_that_renames_no_folders_serves(monkeypatch):
    """As gcsfuse."""
    weightcast.export("source", "direct", "trtllm")
    rename = os.rename

    def files_only(source, target):
        if os.path.isdir(source):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        rename(source, target)

    monkeypatch.setattr(os, "rename", files_only)
    for tp in (2, 1):
        weightcast.export("source", "out", "trtllm", tp=tp, force=True)
    assert files_of("out") == files_of("direct") and sorted(os.listdir()) == ["direct", "out", "source"]


@pytest.fixture(params=["overwritten", "renamed"])
def swap(request):
    """Puts other weights in the source's place, with the same sizes and times."""
    plain_llama(Path("other"), seed=1)
    for name in os.listdir("source"):
        shutil.copystat(f"source/{name}", f"other/{name}")

    def swap():
        if request.param == "overwritten":
            shutil.copy2("other/model.safetensors", "source/model.safetensors")
        else:
            os.rename("source", "gone")
            os.rename("other", "source")

    return swap


def test_a_swapped_source_is_not_resumed_from(swap):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        weightcast.export("source", "out", "trtllm", progress=interrupt)
    swap()
    assert weightcast.export("source", "out", "trtllm").files == weightcast.export("source", "direct", "trtllm").files


def test_a_swapped_source_is_not_up_to_date(swap):
    weightcast.apply(recipe())
    swap()
    assert weightcast.apply("recipe.toml")[0].status == "written"


def test_a_source_swapped_midway_fails_the_export(swap):
    model = weightcast.load("source")
    swap()
    weightcast.export(plain_llama(Path("third")), "unrelated", "trtllm")  # Its end closes every open file.
    with pytest.raises(weightcast.StorageError, match="changed while"):
        weightcast.export(model, "out", "trtllm")


@pytest.mark.parametrize("damage", [None, "flipped", "shortened", "missing"])
def test_apply_verifies_an_export_that_stands_and_writes_it_again_if_it_fails(damage):
    weightcast.apply(recipe())
    sound, weights = payload(files_of("out")), Path("out/rank0.safetensors")
    if damage == "missing":
        weights.unlink()
    elif damage:
        weights.write_bytes(weights.read_bytes()[:-2] + (b"\1\2" if damage == "flipped" else b""))
    (report,) = weightcast.apply(recipe("verify = true"))
    assert (report.status, report.verified) == ("written" if damage else "skipped", True)
    assert payload(files_of("out")) == sound


@pytest.mark.parametrize("second", ["link", "link/inner", "./out/", "source/../out"])
def test_two_outputs_of_a_recipe_that_are_one_folder(second):
    os.symlink("out", "link")
    result = run("apply", recipe(f'[[export]]\ntarget = "hf"\nout = "{second}"'))
    assert result.code == 2 and "that of another export" in result.err and not os.path.exists("out")

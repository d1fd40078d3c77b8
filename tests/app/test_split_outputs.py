"""A file and its numbered parts are one output: an export of either form replaces the other."""

import os

import weightcast
from support.cli import run
from support.models import tiny


def test_a_recipe_leaves_no_earlier_split_behind(tmp_path):
    weightcast.export(tiny().path, tmp_path / "out" / "g-other.gguf", "gguf")
    neighbours, counts = set(os.listdir(tmp_path / "out")), []
    for size in ("1GB", "600kB", "300kB", "1GB"):
        export = f'target = "gguf"\nout = "out/g.gguf"\nmax_shard_size = "{size}"\n'
        (tmp_path / "recipe.toml").write_text(f'source = "{tiny().path}"\n[[export]]\n{export}')
        [report] = weightcast.apply(tmp_path / "recipe.toml")
        names = [file.name for file in report.files]
        assert set(os.listdir(tmp_path / "out")) == {*neighbours, *names, f"{names[0]}.weightcast.json"}
        assert weightcast.apply(tmp_path / "recipe.toml")[0].status == "skipped"
        counts.append(len(names))
    assert 1 == counts[0] == counts[3] < counts[1] < counts[2]


def test_only_force_replaces_the_other_form_and_only_our_own(tmp_path):
    command = ["export", "gguf", tiny().path, tmp_path / "g.gguf"]
    assert run(*command).code == 0
    assert "Add --force" in run(*command, "--max-shard-size", "600kB").err
    assert run(*command, "--max-shard-size", "600kB", "--force").code == 0 and not (tmp_path / "g.gguf").exists()
    (tmp_path / "g.gguf").write_bytes(b"another tool's")
    assert run(*command, "--max-shard-size", "300kB", "--force").code == 0 and (tmp_path / "g.gguf").exists()

"""What the command line prints, and how it fails."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import weightcast
from support.cli import run
from support.models import tiny

OUTPUTS = {"trtllm": "out", "opennmt": "out.pt", "yalm": "out.yalm", "onnx": "out", "hf": "out", "gguf": "out.gguf"}
every_target = pytest.mark.parametrize(("target", "name"), OUTPUTS.items())
POISONED = "model.layers.2.mlp.down_proj.weight"


def changed(folder, change):
    source = shutil.copytree(tiny().path, folder / "source")
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, source / "model.safetensors")
    return source


def python(*arguments, **more):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **more)


@every_target
@pytest.mark.parametrize(("value", "message"), [(np.nan, "holds NaN"), (1e5, "overflows fp16")])
def test_a_bad_value_found_midway_leaves_nothing(tmp_path, target, name, value, message):
    source = changed(tmp_path, lambda tensors: tensors[POISONED].put(-1, value))
    result = run("export", target, source, tmp_path / "new" / name, "--dtype", "fp16", "--quiet")
    assert (result.code, result.out, os.listdir(tmp_path)) == (2, "", ["source"])
    assert re.fullmatch(f"error: Tensor {POISONED} in .*model.safetensors .*{message}.*\n", result.err)


@every_target
def test_a_dry_run_lists_what_the_export_writes(tmp_path, target, name):
    planned = run("export", target, tiny().path, tmp_path / "new" / name, "--dry-run", "--json").json
    assert (planned["status"], os.listdir(tmp_path)) == ("planned", [])
    written = run("export", target, tiny().path, tmp_path / "new" / name, "--json").json
    folder = tmp_path / "new" / (name if name == "out" else "")
    assert {file["name"]: file["size"] for file in planned["files"]} == {
        path.name: path.stat().st_size for path in folder.iterdir() if "weightcast.json" not in path.name
    }
    assert written["usage"] == planned["usage"]


@every_target
def test_odd_paths_stay_text_in_the_printed_command(tmp_path, target, name):
    source = shutil.copytree(tiny().path, tmp_path / "módel [v2] $(x)")
    result = run("export", target, f"{source}{os.sep}", tmp_path / "it's $(ü); here" / name, "--verify")
    assert result.code == 0, result.err
    commands = result.out.split("Use it with:\n")[1].splitlines()
    assert any("it's $(ü); here" in word for word in shlex.split(commands[0]))
    assert re.search(r"100% +[\d.]+ MB of [\d.]+ MB, [\d.]+ [kMG]B/s, 0:00:00 left", result.err)


def hub_cache(folder, model):
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("abc\n")
    (folder / "snapshots" / "older").mkdir(parents=True)
    (snapshot := folder / "snapshots" / "abc").mkdir()
    for file in model.iterdir():
        (snapshot / file.name).symlink_to(file)
    return folder


def level_above(folder, model):
    (folder / "logs").mkdir()
    shutil.copytree(model, folder / "final")
    return folder


def link(folder, model):
    (folder / "link").symlink_to(model)
    return folder / "link"


@pytest.mark.parametrize(
    "arrange",
    [
        hub_cache,
        level_above,
        link,
        lambda _, model: model / "model.safetensors",
        lambda _, model: model / "config.json",
    ],
)
def test_a_model_is_found_however_it_is_given(tmp_path, arrange):
    (tmp_path / "given").mkdir()
    found = weightcast.export(arrange(tmp_path / "given", tiny().path), tmp_path / "a", "trtllm")
    assert found.files == weightcast.export(tiny().path, tmp_path / "b", "trtllm").files


def test_several_models_below_a_folder_are_listed(tmp_path):
    for name in ("base", "tuned"):
        (tmp_path / name).symlink_to(tiny().path)
    assert "several models: base, tuned" in run("inspect", tmp_path).err


def test_a_name_cannot_steer_the_terminal(tmp_path):
    source = changed(tmp_path, lambda tensors: tensors.update({"\x1b[2J\nerror: fake": np.ones(1, "f4")}))
    error = run("inspect", source).err
    assert r"\x1b[2J\nerror: fake" in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        (["--tp", "two"], "InputError", "--tp must be a whole number, not two"),
        (["--dtype", "fp8"], "InputError", "--dtype must be one of fp32, fp16, bf16"),
        (["--threads", 0], "InputError", "--threads must be 1 or more"),
        (["--drop", "rope_scaling"], "InputError", "Did you mean rope-scaling?"),
        (["--drop", "experts"], "InputError", "useless without it"),
        (["--set", "rope_thetta=1"], "InputError", "Did you mean rope_theta?"),
        (["--set", "rope_theta"], "UsageError", "not KEY=VALUE"),
        (["--shards", 2], "UsageError", "No such option"),
    ],
)
def test_errors_are_json_too(tmp_path, flags, kind, message):
    result = run("export", "trtllm", tiny().path, tmp_path / "out", *flags, "--json")
    error = result.json["error"]
    assert (result.code, result.json["ok"], error["type"], error["exit_code"]) == (2, False, kind, 2)
    assert message in error["message"]


def test_a_refusal_names_the_way_out_and_a_drop_is_recorded(tmp_path):
    source, out = tiny("llama-llama3").path, tmp_path / "model.pt"
    assert re.search("--drop rope-scaling.*take this model: trtllm", run("export", "opennmt", source, out).err)
    assert "warning: Dropped rope scaling" in run("export", "opennmt", source, out, "--drop", "rope-scaling").err
    manifest = json.loads((tmp_path / "model.pt.weightcast.json").read_text())
    assert manifest["job"]["drop"] == ["rope-scaling"]
    assert "Dropped rope scaling" in manifest["warnings"][0]


def test_inspect():
    shown = run("inspect", tiny("mixtral").path).out
    assert f"{tiny('mixtral').module.num_parameters():,}" in shown
    assert re.search(r"trtllm +exact +tp 1, 2, 4\b", shown)
    assert re.search(r"opennmt +refused\n.*experts", shown)


def test_an_export_in_floats_imports_nothing_that_only_others_need(tmp_path):
    """Imports are most of the time before the first byte."""
    script = "import sys; from weightcast.cli import main; assert main(sys.argv[1:]) == 0; print(*sys.modules)"
    done = python("-c", script, "export", "hf", tiny().path, "out", "--quiet", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    unneeded = r"yaml|weightcast\.(verification|calibration|quantization\.stage|families\.(nemotron_h|draft_forms))"
    assert not [name for name in done.stdout.split() if re.match(unneeded, name)]


def test_help_imports_no_numpy_and_an_export_no_torch(tmp_path):
    script = """if True:
        import sys
        from weightcast.cli import main
        assert main(["--help"]) == main(["--version"]) == 0 and "numpy" not in sys.modules
        for target, name in zip(sys.argv[2::2], sys.argv[3::2]):
            assert main(["export", target, sys.argv[1], f"{target}/{name}", "--verify"]) == 0
        assert not {"torch", "transformers", "safetensors", "boto3", "ray"} & set(sys.modules)
    """
    done = python("-c", script, tiny().path, *(word for pair in OUTPUTS.items() for word in pair), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("given", [{"tokenizer": "t"}, {"lora": "a"}, {"overrides": {"rope_theta": 5}}], ids=str)
def test_a_loaded_model_takes_no_arguments_of_load(tmp_path, given):
    model = weightcast.load(tiny("llama").path)
    weightcast.export(model, tmp_path / "out", "hf")
    for function, arguments in (
        (weightcast.inspect, [model]),
        (weightcast.export, [model, tmp_path / "other", "hf"]),
        (weightcast.verify, [tmp_path / "out", model]),
    ):
        with pytest.raises(weightcast.InputError, match="already loaded"):
            function(*arguments, **given)


def test_without_native_code_the_bytes_are_the_same(tmp_path):
    script = """if True:
        import sys
        for name in ("tensors._kernels", "engines._engine"):
            sys.modules[f"weightcast.{name}"] = None
        from weightcast.cli import main
        sys.exit(main())
    """
    source = tiny("gpt2").path
    done = python("-c", script, "export", "trtllm", source, tmp_path / "a", "--tp", 2, "--dtype", "bf16", "--json")
    result, native = json.loads(done.stdout), weightcast.export(source, tmp_path / "b", "trtllm", tp=2, dtype="bf16")
    assert [file["crc32"] for file in result["files"]] == [file.crc32 for file in native.files]
    assert "numpy casts" in result["notes"][-1]


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_a_message_and_no_output(tmp_path, number):
    script = f"""if True:
        import os, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith("journal") and args[1] == "a"
                         and os.kill(os.getpid(), {int(number)}))
        from weightcast.cli import main
        sys.exit(main())
    """
    done = python("-c", script, "export", "trtllm", tiny().path, tmp_path / "out")
    assert (done.returncode, os.listdir(tmp_path)) == (128 + number, [".out.weightcast-partial"])
    assert done.stderr.strip().startswith("error: Interrupted")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar(tmp_path):
    import termios

    ours, theirs = os.openpty()
    if hasattr(termios, "tcsetwinsize"):
        termios.tcsetwinsize(theirs, (24, 100))
    command = [sys.executable, "-m", "weightcast", "export", "hf", tiny().path, tmp_path / "out"]
    subprocess.run(command, stderr=theirs, check=True)
    assert re.search(rb"%\|.*M \[.*B/s\]", os.read(ours, 10_000))

"""What calibration gives GPTQ and the search, and how it shares out, bounds and resumes that work."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import weightcast
from support.cli import run
from support.models import tiny
from support.quantized import BLOCKS, TEXT, calibration_file, config_of
from weightcast.app import calibrating
from weightcast.calibration import cache, sample
from weightcast.engines.user_text import UserText
from weightcast.quantization.algorithms import gptq
from weightcast.quantization.checksum import checksum_key, rows_checksum
from weightcast.quantization.policy import Linear
from weightcast.quantization.statistics import HEAD, Importance, Measurements
from weightcast.tensors.compose import from_array
from weightcast.tensors.dtypes import F32

DELTA_NET = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
}
"""llama.cpp wants the columns of its output in another order."""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    calibration_file()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def export(source, out="out.gguf", target="gguf", **options):
    weightcast.export(source, out, target, **{"quant": "q4_0", "calibrate": calibration_file(), **options})
    return Path(out)


def manifest_of(out):
    return config_of(out, "weightcast.json") if out.is_dir() else config_of(out.parent, f"{out.name}.weightcast.json")


def in_cache(pattern):
    return list(Path("cache").rglob(pattern))


@pytest.fixture
def hessians(monkeypatch):
    """Those that GPTQ is given, with their tokens."""
    given, factor = [], gptq.factor

    def noting(hessian, tokens, *more):
        given.append((hessian.copy(), tokens))
        return factor(hessian, tokens, *more)

    monkeypatch.setattr(gptq, "factor", noting)
    return given


def hooked_inputs(model):
    """By transformers' name of each linear module, all its inputs."""
    sequences = sample.read_sample(UserText((TEXT,), ""), weightcast.load(model.path), 10**6).sequences
    inputs = defaultdict(list)
    linears = [(name, each) for name, each in model.module.named_modules() if isinstance(each, torch.nn.Linear)]
    hooks = [m.register_forward_pre_hook(lambda _, x, n=n: inputs[n].append(x[0][0])) for n, m in linears]
    with torch.no_grad():
        for ids in sequences:
            model.module(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(each).double().numpy() for name, each in inputs.items()}


def test_each_input_has_one_hessian_which_is_that_of_hooks(hessians):
    model = tiny(**BLOCKS)
    export(model.path, rounding="gptq")
    inputs = [x for name, x in hooked_inputs(model).items() if re.search("q_proj|o_proj|up_proj|down_proj|head", name)]
    assert len(hessians) == len(inputs) == 9
    for x in inputs:
        errors = [np.abs(h - x.T @ x).max() for h, tokens in hessians if tokens == len(x) and len(h) == x.shape[1]]
        assert min(errors) < 5e-3 * (x.T @ x).max()


def test_importance_is_that_of_hooks_and_a_tied_embedding_has_the_heads(monkeypatch):
    model, found = tiny("llama-tied", **BLOCKS), {}
    lookup = Measurements.importance_of

    def noting(measurements, linear):
        found[linear.name] = measurements, linear
        return lookup(measurements, linear)

    monkeypatch.setattr(Measurements, "importance_of", noting)
    export(model.path, rounding="search")
    inputs = hooked_inputs(model)
    for ours, theirs in (("token_embd", "lm_head"), ("blk.1.ffn_down", "model.layers.1.mlp.down_proj")):
        measurements, linear = found[f"{ours}.weight"]
        mean_squares, tokens = measurements.importance(linear.inputs[0])
        assert tokens == len(inputs[theirs])
        np.testing.assert_allclose(mean_squares, np.square(inputs[theirs]).mean(axis=0), rtol=1e-3)


def test_importance_follows_the_columns_and_counts_for_less_with_few_tokens():
    squares = np.array([9, 0, 0, 3], F32)
    known = {"experts.0": Importance(squares, 10**9), "experts.1": Importance(squares, 32)}
    stack = Linear("", from_array(np.zeros((3, 2, 4), F32)), [*known, "experts.2"], column_order=np.array([3, 2, 1, 0]))
    many, few, none = Measurements(importance=known.get).importance_of(stack).numpy()
    np.testing.assert_allclose(many, [3, 0, 0, 9], atol=1e-6)
    assert few.argmax() == 3 and few.max() < 2 * few.min() and not none.any()


@pytest.mark.parametrize(
    ("case", "sizes", "out", "quant"),
    [
        ("mixtral", BLOCKS, "out.gguf", "q4_0"),
        ("qwen3.5", DELTA_NET, "out.gguf", "q4_0"),
        ("deepseek-v3", {"rms_norm_eps": 1e-6}, "out.gguf", "q4_0"),
        ("llama-tied", BLOCKS, "out.yalm", "int4"),
        ("phi3", BLOCKS, "hf", "int4-group"),
        ("mixtral", BLOCKS, "hf", "nvfp4"),
        ("llama", BLOCKS, "trtllm", "int4-group"),
    ],
)
def test_the_file_holds_the_values_that_gptq_chose(case, sizes, out, quant):
    out = export(tiny(case, dtype="bfloat16", **sizes).path, out, out.rpartition(".")[2], quant=quant, rounding="gptq")
    recorded, stored, sums = manifest_of(out)["gptq_checksums"], weightcast.load(out), defaultdict(int)
    for name, tensor in {HEAD: stored["embed.weight"], **stored.tensors}.items():
        for key in recorded:
            if checksum_key([name]) in key.split("+"):
                sums[key] += rows_checksum(tensor.numpy(F32))
    assert len(recorded) >= 8 and {key: f"{value % 2**32:08x}" for key, value in sums.items()} == recorded
    assert not in_cache("*.codes") + in_cache("inputs-*") + in_cache("hidden-*")


def test_each_expert_has_the_hessian_of_its_own_tokens(hessians):
    export(tiny("mixtral", **BLOCKS).path, calibrate_tokens=250)
    of_down = [tokens for hessian, tokens in hessians if len(hessian) == BLOCKS["intermediate_size"]]
    assert len(of_down) == 2 * 4 and sum(of_down) == 2 * 2 * 250


@pytest.mark.parametrize("rounding", ["gptq", "search"])
@pytest.mark.parametrize(("out", "quant"), [("gguf", "q4_0"), ("hf", "int4-group")])
def test_experts_that_few_tokens_chose_are_rounded_as_without_data(rounding, out, quant):
    path = tiny("mixtral", **BLOCKS).path
    calibrated = weightcast.load(export(path, f"a.{out}", out, quant=quant, rounding=rounding, calibrate_tokens=33))
    searched = weightcast.load(export(path, f"b.{out}", out, quant=quant, calibrate=None))
    for name, tensor in searched.tensors.items():
        if ".experts." in name or ".attn.o." in name:
            assert np.array_equal(calibrated[name].numpy(), tensor.numpy()) == (".experts." in name)


class Stop:
    def __init__(self, after=None):
        self.layers, self.after = [], after

    def __call__(self, done, total):
        pass

    def calibrating(self, done, total):
        self.layers.append(done)
        if done == self.after:
            raise KeyboardInterrupt


@pytest.mark.parametrize("damage", [None, "changed", "cut"])
def test_a_stopped_job_resumes_and_never_takes_damaged_codes(damage):
    path = tiny(**BLOCKS).path
    with pytest.raises(KeyboardInterrupt):
        export(path, progress=Stop(after=1))
    if damage:
        data = bytearray((file := in_cache("*.codes")[0]).read_bytes())
        data[5] ^= 1
        file.write_bytes(data if damage == "changed" else data[:100])
    resumed = export(path, progress=(progress := Stop()), threads=1)
    assert progress.layers == ([0, 1, 2] if damage else [1, 2])
    shutil.rmtree("cache")
    assert resumed.read_bytes() == export(path, threads=5, force=True, out="again/out.gguf").read_bytes()


def test_jobs_at_once_and_models_in_memory_get_temporary_folders():
    first, second = cache.Folder("key"), cache.Folder("key")
    assert first.path.name == "key" and second.path != first.path
    temporary = second.path
    del second
    assert not temporary.exists()
    model = tiny(**BLOCKS)
    assert manifest_of(export(model.module, tokenizer=model.path))["gptq_checksums"]


def test_a_cache_that_cannot_be_made_is_not_needed(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("file"))
    assert manifest_of(export(tiny(**BLOCKS).path))["gptq_checksums"]


def test_a_cache_without_room_is_refused_before_any_work(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(cache, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(weightcast.StorageError, match="Set XDG_CACHE_HOME"):
        export(tiny(**BLOCKS).path, progress=(progress := Stop()))
    assert not progress.layers and export(tiny(**BLOCKS).path, rounding="search").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_the_least_memory_that_a_refusal_names_is_enough_and_is_kept_to():
    path = tiny(dtype="bfloat16", **BLOCKS | {"intermediate_size": 4096, "num_hidden_layers": 1}).path
    script = (
        "import atexit, weightcast.cli as c; atexit.register(lambda: print(open('/proc/self/status').read())); c.main()"
    )
    command = [sys.executable, "-c", script, "export", "gguf", path, "out.gguf", "--quant", "q4_0", "--threads", "16"]
    command += ["--calibrate", "builtin", "--calibrate-tokens", "2048", "--max-memory"]
    refused = subprocess.run([*command, "150MB"], capture_output=True, text=True)
    least = int(re.search(r"Give it (\d+)MB", refused.stderr)[1])
    assert not Path("cache").exists()
    done = subprocess.run([*command, f"{least}MB"], capture_output=True, text=True, check=True)
    assert 0.4 * least < int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) * 1024 / 1e6 < least


@pytest.mark.parametrize(("target", "quant"), [("gguf", "q4_0"), ("hf", "nvfp4")])
def test_torchs_tensors_give_as_good_a_model(target, quant, monkeypatch):
    path = tiny("mixtral", **BLOCKS).path
    on_numpy = weightcast.load(export(path, f"numpy.{target}", target, quant=quant))
    monkeypatch.setattr(calibrating, "torch_device", lambda asked: "cpu")
    monkeypatch.delattr(torch.Tensor, "__array__")  # numpy cannot take a GPU's tensor either.
    monkeypatch.setattr(torch, "from_numpy", torch.tensor)  # Nor does it share a GPU's memory.
    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
    on_torch = weightcast.load(export(path, f"torch.{target}", target, quant=quant, device="cuda"))
    source = weightcast.load(path)
    for name in ("layers.0.attn.q.weight", "layers.1.mlp.experts.2.down.weight"):
        ours, theirs, exact = (each[name].numpy(F32) for each in (on_torch, on_numpy, source))
        assert np.square(ours - exact).sum() == pytest.approx(np.square(theirs - exact).sum(), rel=0.03)
        assert np.mean(ours == theirs) > 0.5


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_a_device_needs_a_gpu_and_something_to_run():
    flags = ["export", "gguf", tiny().path, "out.gguf", "--quant", "q4_0", "--device", "cuda"]
    assert "Add --calibrate builtin" in run(*flags).err
    assert "torch finds none" in run(*flags, "--calibrate", "builtin").err


@pytest.mark.parametrize(
    "template", ["{{ messages | tojson }}", "{{ raise_exception('no') if tools else messages | tojson }}", None]
)
def test_the_built_in_text_goes_through_a_template_as_far_as_that_takes_it(template):
    shutil.copytree(tiny().path, "model")
    Path("model/chat_template.jinja").unlink(missing_ok=True)
    settings = config_of(Path("model"), "tokenizer_config.json") | {"chat_template": template}
    Path("model/tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = weightcast.load("model").tokenizer
    text = "".join(map(tokenizer.decode, sample.builtin_text(tokenizer).sequences(tokenizer, 512)))
    assert "get_forecast" in text and "merge_intervals" in text
    assert ('"role": "user"' in text) == bool(template)
    assert ('"role": "tool"' in text) == (template == "{{ messages | tojson }}")


def test_the_held_out_text_shares_no_long_line_with_the_built_in_one():
    builtin = (sample.HELD_OUT.parent / "builtin.jsonl").read_text("utf-8")
    lines = [line.strip()[:60] for line in sample.HELD_OUT.read_text("utf-8").splitlines() if len(line.strip()) > 40]
    assert len(lines) > 40 and not [line for line in lines if line in builtin]


def test_an_uncalibrated_export_names_builtin_which_is_no_path():
    flags = ["export", "gguf", tiny(**BLOCKS).path, "out.gguf", "--quant"]
    assert "--calibrate builtin" in run(*flags, "q4_0", "--dry-run").err
    assert "--calibrate builtin" not in run(*flags, "q8_0", "--dry-run").err
    Path("work").mkdir()
    recipe = f'source = {json.dumps(str(flags[2]))}\n[[export]]\ntarget = "gguf"\nout = "out.gguf"\nquant = "q4_0"\n'
    Path("work/recipe.toml").write_text(recipe + 'calibrate = "builtin"\ncalibrate_tokens = 300\n')
    assert "--calibrate builtin" not in run("apply", "work/recipe.toml").err
    assert manifest_of(Path("work/out.gguf"))["job"]["options"]["calibrate"] == "builtin"
    assert "up to date" in run("apply", "work/recipe.toml").out

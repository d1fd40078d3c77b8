"""`--rounding`, on every target."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightcast
from support.cli import run
from support.models import tiny
from support.quantized import BLOCKS, calibration_file
from weightcast.calibration.sample import HELD_OUT
from weightcast.engines.forward import NumpySession
from weightcast.verification.distance import distance

FOUR_BITS = {"hf": "int4-group", "trtllm": "int4-group", "gguf": "q4_0", "yalm": "int4"}
EIGHT_BITS = {"hf": "fp8", "trtllm": "fp8", "gguf": "q8_0", "yalm": "int8"}


@pytest.fixture(scope="module")
def source():
    return tiny("llama", dtype="bfloat16", **BLOCKS).path


def output(folder, target, name="model"):
    return folder / (name if target in ("hf", "trtllm") else f"{name}.{target}")


@pytest.mark.parametrize("target", FOUR_BITS)
def test_the_default_is_the_best_that_the_data_allows(target, source, tmp_path):
    data = {"calibrate": calibration_file()}
    cases = [("nearest", {"rounding": "nearest"}), ("search", {}), ("search", {"rounding": "search", **data})]
    matrices = set()
    for index, (method, options) in enumerate([*cases, ("gptq", data)]):
        out = output(tmp_path, target, str(index))
        report = weightcast.export(source, out, target, quant=FOUR_BITS[target], verify=True, **options)
        assert report.options["rounding"] == method
        matrices.add(weightcast.load(out)["layers.1.mlp.down.weight"].numpy().tobytes())
    assert len(matrices) == 4
    report = weightcast.export(source, output(tmp_path, target), target, quant=EIGHT_BITS[target])
    assert report.options["rounding"] == "nearest"


@pytest.mark.parametrize(
    ("flags", "message", "ways_out"),
    [
        ("gguf --rounding search", "--rounding goes with a --quant", ["gguf --rounding search --quant q4_0"]),
        ("trtllm --quant int4-wo --rounding search", "--rounding goes with a --quant", ["trtllm --quant int4-wo"]),
        ("yalm --quant int4 --rounding gptq", "needs data", ["yalm --quant int4 --rounding search"]),
        ("yalm --quant int4 --quant-exclude *.mlp", "fixes the type", ["yalm --quant int8"]),
        ("gguf --calibrate TEXT", "Add a --quant", ["gguf --calibrate TEXT --quant q4_0"]),
        ("hf --quant fp8 --calibrate TEXT", "Use --rounding gptq", ["hf --quant fp8 --calibrate TEXT --rounding gptq"]),
        ("hf --quant gptq", "--quant int4-group --calibrate builtin", []),
    ],
)
def test_what_makes_no_sense_is_refused_with_a_way_out(flags, message, ways_out, source, tmp_path):
    def export(line, *more):
        target, *rest = line.replace("TEXT", str(calibration_file())).split()
        return run("export", target, source, output(tmp_path, target), *rest, *more)

    refused = export(flags)
    assert refused.code == 2 and message in " ".join(refused.err.split())
    assert all(export(line, "--verify").code == 0 for line in ways_out)


def test_gguf_leaves_excluded_matrices_in_floats(source, tmp_path):
    import gguf

    weightcast.export(source, tmp_path / "m.gguf", "gguf", quant="q4_0", quant_exclude=["*.ffn_down"], verify=True)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert (types["blk.1.ffn_down.weight"], types["blk.1.ffn_up.weight"]) == ("BF16", "Q4_0")


def test_an_export_from_before_the_flag_counts_as_nearest(source, tmp_path):
    out, file = tmp_path / "m.yalm", tmp_path / "m.yalm.weightcast.json"
    weightcast.export(source, out, "yalm", quant="int4", rounding="nearest")
    manifest = json.loads(file.read_text())
    del manifest["job"]["options"]["rounding"]
    file.write_text(json.dumps(manifest))
    recipe = tmp_path / "recipe.toml"
    for line, status in (('rounding = "nearest"', "skipped"), ("", "written")):
        recipe.write_text(f'source = "{source}"\n[[export]]\ntarget = "yalm"\nout = "m.yalm"\nquant = "int4"\n{line}')
        assert [each.status for each in weightcast.apply(recipe)] == [status]


def test_each_method_beats_nearest_on_smollm2(tmp_path):
    """The KL divergences measure 0.36, 0.25 and 0.12."""
    calibration_file()
    model = weightcast.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = model.tokenizer.encode(HELD_OUT.read_text(encoding="utf-8"))[:256]
    found = []
    with ThreadPoolExecutor(2) as pool:
        truth = NumpySession(model, 0, pool).feed(ids, all_logits=True)
        for options in ({"rounding": "nearest"}, {}, {"calibrate": "builtin", "calibrate_tokens": 1024}):
            out = tmp_path / str(len(found))
            weightcast.export(model, out, "hf", quant="int4-group", **options)
            logits = NumpySession(weightcast.load(out), 0, pool).feed(ids, all_logits=True)
            found.append(distance(logits, truth).kl_divergence)
    plain, searched, calibrated = found
    assert searched < 0.85 * plain
    assert calibrated < 0.7 * searched

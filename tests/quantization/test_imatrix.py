"""llama.cpp's importance matrices, from llama-imatrix and for llama-quantize."""

import functools
import shutil

import gguf
import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.cli import run
from support.gguf_cases import for_llama_cpp
from support.models import CORPUS
from support.quantized import calibration_file
from support.tools import lasting_folder
from weightcast.app.importance_files import with_imatrix

WIDE = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 256}
CHANGES = {
    "llama": WIDE | {"num_hidden_layers": 8},
    "mixtral": WIDE | {"num_hidden_layers": 1},
    "qwen3.5": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "deepseek-v3": {"kv_lora_rank": 64, "qk_nope_head_dim": 32},
}
TOKENS = 128


def source_of(case):
    return for_llama_cpp(case, **CHANGES[case]).path


@functools.cache
def theirs(case):
    """A folder with a text, the model in floats, and what llama-imatrix measures on the text's first chunk."""
    calibration_file()  # It moves the cache.
    folder = lasting_folder()
    (folder / "text.txt").write_text(" ".join([CORPUS, CORPUS.upper(), CORPUS[::-1]] * 3))
    weightcast.export(source_of(case), folder / "plain.gguf", "gguf")
    flags = ["-m", folder / "plain.gguf", "-f", folder / "text.txt", "-c", TOKENS, "--chunks", 1, "-t", 1, "--no-ppl"]
    llama_cpp.run("llama-imatrix", *flags, "-o", folder / "imatrix.gguf")
    if case == "mixtral":
        llama_cpp.run("llama-imatrix", *flags, "-o", folder / "imatrix.dat", "--output-format", "dat")
    return folder


def importance_in(file, source):
    model = weightcast.load(source)
    lookup = with_imatrix(model, str(file)).model.quantization.measurements.importance
    return {name: found.mean_squares for name in model.tensors if (found := lookup(name))}


def types_in(file):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("case", CHANGES)
def test_a_saved_matrix_has_what_llama_imatrix_measures_and_llama_quantize_takes_it(case, tmp_path):
    folder, saved = theirs(case), tmp_path / "imatrix.gguf"
    settings = {"calibrate": folder / "text.txt", "calibrate_tokens": TOKENS, "save_imatrix": saved}
    weightcast.export(source_of(case), tmp_path / "model.gguf", "gguf", **settings)
    ours, expected = (
        {each.name: each.data for each in gguf.GGUFReader(file).tensors} for file in (saved, folder / "imatrix.gguf")
    )
    unseen = {name.split(".")[2] for name in expected.keys() - ours.keys()}
    assert unseen <= {"ffn_gate_inp", "attn_k_b"}
    for name in expected.keys() & ours.keys():
        assert "attn_v_b" in name or ours[name].squeeze().shape == expected[name].squeeze().shape, name
        if "attn_v_b" not in name:  # llama.cpp expands the latents after attention has averaged them.
            assert np.abs(ours[name].squeeze() - expected[name].squeeze()).mean() <= 0.03 * expected[name].mean(), name
    llama_cpp.quantize(folder / "plain.gguf", tmp_path / "theirs.gguf", "Q4_K_M", "--imatrix", saved)
    from_ours, from_theirs = (importance_in(file, source_of(case)) for file in (saved, folder / "imatrix.gguf"))
    assert from_theirs.keys() <= from_ours.keys() and any(".down." in name for name in from_theirs)


def test_reordered_columns_come_back_in_the_order_of_the_model(tmp_path):
    folder, source = theirs("qwen3.5"), source_of("qwen3.5")
    module, seen = for_llama_cpp("qwen3.5", **CHANGES["qwen3.5"]).module, []
    hook = module.model.layers[0].linear_attn.out_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    ids = llama_cpp.tokenize(folder / "plain.gguf", (folder / "text.txt").read_text())[:TOKENS]
    for_llama_cpp("qwen3.5", **CHANGES["qwen3.5"]).logits(ids)
    hook.remove()
    found = importance_in(folder / "imatrix.gguf", source)["layers.0.delta.out.weight"]
    np.testing.assert_allclose(found, seen[0][0].square().mean(0), rtol=0.02)


def test_the_older_form_gives_the_same_importance():
    new, old = (importance_in(theirs("mixtral") / f"imatrix.{end}", source_of("mixtral")) for end in ("gguf", "dat"))
    assert new.keys() == old.keys() and "layers.0.mlp.experts.3.down.weight" in old
    for name in new:
        np.testing.assert_allclose(old[name], new[name], rtol=1e-5)


@pytest.mark.parametrize("mix", ["iq4_xs", "q4_0", "q5_0"])
def test_mixes_that_depend_on_it_have_the_types_of_llama_quantize(mix, tmp_path):
    folder = theirs("llama")
    weightcast.export(source_of("llama"), tmp_path / "ours.gguf", "gguf", quant=mix, imatrix=folder / "imatrix.gguf")
    llama_cpp.quantize(folder / "plain.gguf", tmp_path / "theirs.gguf", mix, "--imatrix", folder / "imatrix.gguf")
    assert types_in(tmp_path / "ours.gguf") == types_in(tmp_path / "theirs.gguf")


@pytest.mark.parametrize(
    ("target", "quant", "by_name"),
    [
        ("gguf", "q4_k_m", False),
        ("hf", "int4-group", False),
        ("hf", "int4-group", True),
        ("yalm", "int4", False),
        ("trtllm", "int4-group", False),
    ],
)
def test_every_target_spares_the_columns_that_it_marks(target, quant, by_name, tmp_path):
    case = "llama" if target == "trtllm" else "mixtral"
    folder, source, marked = (
        theirs(case),
        shutil.copytree(source_of(case), tmp_path / "source"),
        np.arange(256) % 16 == 3,
    )
    entries = {each.name: each.data for each in gguf.GGUFReader(folder / "imatrix.gguf").tensors}
    entries = {
        name: np.where(marked, 1e5, 1).astype("f4") + 0 * each if "sum2" in name else 0 * each + 1e4
        for name, each in entries.items()
    }
    file = write_imatrix(tmp_path / "marked.gguf", entries)
    model_type = {"model_type": "unknown"} if by_name else None
    out = tmp_path / {"gguf": "model.gguf", "yalm": "model.yalm"}.get(target, "model")
    report = weightcast.export(source, out, target, quant=quant, imatrix=file, overrides=model_type)
    assert report.depth == ("by name" if by_name else "modelled") and "imatrix-incomplete" not in report.warning_codes
    before, after = (
        weightcast.load(source),
        weightcast.load(out, overrides={"model_type": "mixtral"} if by_name else None),
    )
    for name in [name for name in before.tensors if name.endswith((".o.weight", ".down.weight"))]:
        errors = np.square(after[name].numpy("f4") - before[name].numpy("f4")).mean(axis=0)
        assert errors[marked].mean() < 0.8 * errors[~marked].mean(), name


def write_imatrix(file, entries):
    writer = gguf.GGUFWriter(file, "llama")
    for name, values in entries.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    return file


def test_a_file_that_is_no_importance_matrix_of_this_model_is_refused(tmp_path):
    folder = theirs("mixtral")
    (tmp_path / "cut.dat").write_bytes((folder / "imatrix.dat").read_bytes()[:2000])
    (tmp_path / "empty").touch()
    not_finite = {
        "blk.0.attn_q.weight.in_sum2": np.full((1, 256), np.nan, "f4"),
        "blk.0.attn_q.weight.counts": np.ones((1, 1), "f4"),
    }
    files = {
        folder / "plain.gguf": "not an importance matrix",
        folder / "text.txt": "not an importance matrix",
        tmp_path / "cut.dat": "cut short",
        tmp_path / "empty": "empty",
        tmp_path: "not a file",
        write_imatrix(tmp_path / "nan.gguf", not_finite): "holds NaN",
        theirs("deepseek-v3") / "imatrix.gguf": "made for this model",
    }
    for file, cause in files.items():
        refusal = run(
            "export", "gguf", source_of("mixtral"), tmp_path / "model.gguf", "--quant", "q4_0", "--imatrix", file
        )
        assert refusal.code == 2 and cause in refusal.err, refusal.err


def test_a_recipe_finds_the_file_beside_it_and_notices_a_change(tmp_path):
    shutil.copy(theirs("mixtral") / "imatrix.gguf", tmp_path / "imatrix")
    lines = ["version = 1", f"source = '{source_of('mixtral')}'", "[[export]]", "target = 'gguf'", "out = 'model.gguf'"]
    (tmp_path / "recipe.toml").write_text("\n".join([*lines, "quant = 'q4_0'", "imatrix = 'imatrix'"]))
    statuses = [weightcast.apply(tmp_path / "recipe.toml")[0].status for _ in range(2)]
    assert (
        statuses == ["written", "skipped"]
        and str(tmp_path) not in (tmp_path / "model.gguf.weightcast.json").read_text()
    )
    shutil.copy(theirs("mixtral") / "imatrix.dat", tmp_path / "imatrix")
    assert weightcast.apply(tmp_path / "recipe.toml")[0].status == "written"


@pytest.mark.parametrize(
    ("flags", "advice", "mended"),
    [
        ("--imatrix FILE", "Add a --quant", "--imatrix FILE --quant q4_0"),
        ("--imatrix FILE --quant q8_0", "--rounding search", "--imatrix FILE --quant q8_0 --rounding search"),
        ("--imatrix FILE --quant q4_0 --calibrate TEXT", "Leave --imatrix out", "--quant q4_0 --calibrate TEXT"),
        ("--save-imatrix NEW", "Add --calibrate", "--save-imatrix NEW --calibrate TEXT"),
        ("--save-imatrix OUT --calibrate TEXT", "place of its own", "--save-imatrix NEW --calibrate TEXT"),
        ("--save-imatrix TEXT --calibrate TEXT", "choose another output", "--save-imatrix NEW --calibrate TEXT"),
    ],
)
def test_the_advice_works(flags, advice, mended, tmp_path):
    folder, out = theirs("mixtral"), tmp_path / "model.gguf"
    paths = {"FILE": folder / "imatrix.gguf", "TEXT": folder / "text.txt", "NEW": tmp_path / "new.gguf", "OUT": out}
    refusal, result = (
        run("export", "gguf", source_of("mixtral"), out, *(paths.get(word, word) for word in each.split()))
        for each in (flags, mended)
    )
    assert refusal.code == 2 and advice in refusal.err and result.code == 0, refusal.err + result.err

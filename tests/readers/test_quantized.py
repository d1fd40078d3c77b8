"""Quantised sources, judged by the code that makes them."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weightcast
from oracles import quantizers
from oracles.modelopt_hf import modelopt_folder
from oracles.quantizers import MAKERS, SIZES, made
from support.cli import run
from support.models import IDS, reference_logits, tiny

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def edited(tmp_path):
    """A copy of a checkpoint, after `change(tensors, quantization_config)`."""

    def edit(name, change):
        folder = shutil.copytree(made(name)[0], tmp_path / "source")
        config, tensors = (
            json.loads((folder / "config.json").read_text()),
            load_file(made(name)[0] / "model.safetensors"),
        )
        change(tensors, config["quantization_config"])
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return edit


def assert_exports(source, expected, out, tolerance=0):
    weightcast.export(source, out, target="hf", dtype="fp32", quant="none")
    written = load_file(out / "model.safetensors")
    assert expected
    for name, weight in expected.items():
        np.testing.assert_allclose(written[name].numpy(), weight, rtol=tolerance, atol=0, err_msg=name)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())


def assert_refused(source, *words):
    result = run("export", "trtllm", source, source.parent / "out")
    assert result.code == 2
    assert all(word in result.err for word in words), result.err
    assert not (source.parent / "out").exists()


@pytest.mark.parametrize("name", MAKERS)
def test_weights_are_those_that_the_maker_reads(name, tmp_path):
    folder, expected = made(name)
    assert_exports(folder, expected, tmp_path / "out", 3e-7 if name == "bnb-int8" else 0)  # It multiplies by 1 / 127.
    down = weightcast.load(folder)["layers.0.mlp.down.weight"]
    np.testing.assert_array_equal(down[13:150, 37:301].numpy(), down.numpy()[13:150, 37:301])


@pytest.mark.parametrize("recipe", ["tensor", "channel", "block"])
def test_modelopt_with_only_its_side_file(recipe, tmp_path):
    folder = shutil.copytree(modelopt_folder(recipe), tmp_path / "source")
    weightcast.export(folder, tmp_path / "declared", target="hf", quant="none")
    written = {name: weight.numpy() for name, weight in load_file(tmp_path / "declared" / "model.safetensors").items()}
    for name, weight in load_file(folder / "simulated.safetensors").items():
        # Its simulation multiplies where its exporter divides, so the two may round a near tie differently.
        assert np.count_nonzero(~np.isclose(written[name], weight, rtol=1e-6, atol=0)) <= 2, name
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_exports(folder, written, tmp_path / "silent")
    assert any("activations" in warning for warning in weightcast.load(folder).warnings) == (recipe == "tensor")


@pytest.mark.parametrize(
    ("case", "sizes"), [("gpt2", {"n_layer": 1, "n_inner": 320}), ("phi3", SIZES), ("mixtral", SIZES), ("qwen2", SIZES)]
)
@pytest.mark.parametrize("maker", [quantizers.gptq, quantizers.awq])
def test_transposed_fused_and_expert_matrices(maker, case, sizes, tmp_path):
    expected = maker(tiny(case, **sizes).path, tmp_path / "source")
    assert_exports(tmp_path / "source", expected, tmp_path / "out")


def test_fp8_with_inverse_scales_gives_the_logits_of_its_scaled_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    folder, expected = made("fp8-blocks")
    reference = copy.deepcopy(tiny(dtype="bfloat16", **SIZES).module)
    reference.load_state_dict({name: torch.tensor(weight) for name, weight in expected.items()}, strict=False)
    weightcast.export(folder, tmp_path / "out", target="hf", dtype="fp32", quant="none")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    np.testing.assert_allclose(reference_logits(exported, IDS), reference_logits(reference, IDS), atol=1e-4)


@pytest.mark.parametrize("name", ["gptq-act-order", "awq", "fp8-blocks"])
@pytest.mark.parametrize(
    ("target", "out", "options"),
    [("trtllm", "out", {"tp": 4}), ("yalm", "out.yalm", {}), ("opennmt", "out.pt", {}), ("onnx", "out", {})],
)
def test_every_target_takes_them(name, target, out, options, tmp_path):
    report = weightcast.export(made(name)[0], tmp_path / out, target=target, verify=True, **options)
    assert any("is quantised" in warning for warning in report.warnings)


def test_the_default_dtype_is_that_of_the_unquantised_tensors(tmp_path):
    assert weightcast.export(made("awq")[0], tmp_path / "out", target="hf", quant="none").options["dtype"] == "bf16"


def test_stacked_experts(tmp_path):
    model = tiny("qwen3-moe", num_hidden_layers=1)
    state, expected = model.module.state_dict(), {}
    for name in [name for name, weight in state.items() if weight.ndim == 3]:
        values, scales = (state[name] * 100).to(torch.float8_e4m3fn), torch.rand(*state[name].shape[:2], 1)
        state |= {name: values, f"{name}_scale_inv": scales}
        expected[name.rpartition(".")[2]] = (values.float() * scales).numpy()
    folder = shutil.copytree(model.path, tmp_path / "source")
    save_file(state, folder / "model.safetensors")
    loaded = weightcast.load(folder)
    np.testing.assert_array_equal(loaded["layers.0.mlp.experts.4.down.weight"].numpy(), expected["down_proj"][4])


@pytest.mark.parametrize(
    ("name", "file", "contents"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_old_checkpoints_have_a_side_file_no_group_index_and_zero_biases(name, file, contents, edited, tmp_path):
    def age(tensors, declaration):
        declaration.clear()
        tensors.pop(f"{DOWN}.g_idx", None)
        tensors[f"{DOWN}.bias"] = torch.zeros(192)

    folder = edited(name, age)
    assert_refused(folder, "qweight", "quantization_config")
    (folder / file).write_text(json.dumps(contents))
    assert_exports(folder, made(name)[1], tmp_path / "out")


def replacing(part, change):
    return lambda tensors, _: tensors.update({f"{DOWN}.{part}": change(tensors.get(f"{DOWN}.{part}")).contiguous()})


def removing(part):
    return lambda tensors, _: tensors.pop(f"{DOWN}.{part}")


def declaring(**keys):
    return lambda _, declaration: declaration.update(keys)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("fp8-blocks", removing("weight_scale_inv"), [DOWN, "without its scale"]),
        ("fp8-blocks", declaring(weight_block_size=None), ["weight_block_size"]),
        ("fp8-blocks", declaring(weight_block_size=[64]), ["two sizes"]),
        ("fp8-blocks", replacing("weight_scale_inv", lambda s: s.T), [DOWN, "[5, 6]"]),
        ("fp8-blocks", replacing("weight_scale_inv", lambda s: s * torch.nan), [DOWN, "NaN"]),
        ("fp8-blocks", replacing("weight_scale_inv", lambda s: s.byte()), [DOWN, "floats"]),
        ("fp8-blocks", replacing("weight", lambda w: w.bfloat16()), [f"{DOWN}.weight_scale_inv"]),
        ("fp8-blocks", replacing("pre_quant_scale", lambda _: torch.ones(320)), ["pre_quant_scale"]),
        ("gptq", removing("qzeros"), [f"{DOWN}.qzeros"]),
        ("gptq", replacing("bias", lambda _: torch.ones(192)), [f"{DOWN}.bias", "not zero"]),
        ("gptq", replacing("g_idx", lambda g: g - 1), [f"{DOWN}.g_idx", "no scale"]),
        ("gptq", replacing("g_idx", lambda g: g[1:]), [f"{DOWN}.g_idx"]),
        ("gptq", replacing("qweight", lambda w: w.short()), [f"{DOWN}.qweight", "int32"]),
        ("gptq", replacing("scales", lambda s: s[1:]), [f"{DOWN}.qzeros"]),
        ("gptq-act-order", removing("g_idx"), ["g_idx", "desc_act"]),
        ("gptq", declaring(quant_method="awq"), ["qweight"]),
        ("awq", declaring(quant_method="gptq"), ["qweight"]),
        ("awq", declaring(group_size=64), ["group_size"]),
        ("gptq", declaring(checkpoint_format="marlin"), ["marlin"]),
        ("gptq", declaring(rotation="hadamard"), ["rotation"]),
        ("awq", declaring(version="GEMV"), ["AWQ", "gemv"]),
        ("awq", declaring(quant_method="aqlm"), ["aqlm"]),
        ("awq", declaring(quant_method="modelopt", quant_algo="W4A8_AWQ"), ["W4A8_AWQ"]),
        ("compressed-rows", declaring(format="marlin-24"), ["marlin-24"]),
        ("compressed-rows", declaring(transform_config={"config_groups": {}}), ["transforms"]),
        ("bnb-nf4", removing("weight.absmax"), [f"{DOWN}.weight.absmax"]),
        ("bnb-nf4", replacing("weight", lambda w: w[1:]), [f"{DOWN}.weight", "bytes"]),
        ("bnb-int8", replacing("weight_format", lambda _: torch.tensor(2)), ["GPU's own order"]),
        ("compressed-nvfp4", replacing("weight_scale", lambda s: s.T), [f"{DOWN}.weight_scale", "[192, 20]"]),
        ("compressed-nvfp4", removing("weight_global_scale"), [f"{DOWN}.weight_scale"]),
        ("compressed-int4", removing("weight_scale"), [f"{DOWN}.weight_scale"]),
        ("compressed-int4-zeros", removing("weight_zero_point"), [f"{DOWN}.weight_zero_point"]),
    ],
)
def test_refusals_name_the_culprit(name, change, words, edited):
    assert_refused(edited(name, change), *words)

import shutil

import pytest
import torch

import weightcast
from oracles.layouts import assert_is_model
from support.folders import edit_tensors
from support.layouts import write_mistral
from support.models import tiny


@pytest.mark.parametrize(
    ("case", "changes", "form"),
    [
        ("mistral", {"head_dim": 24}, "safetensors"),
        ("mistral-window", {}, "pth"),
        ("mixtral", {}, "safetensors"),
        ("mixtral", {}, "stacked"),
    ],
)
def test_native_files_give_the_original(tmp_path, case, changes, form):
    original = tiny(case, **changes)
    model = weightcast.load(write_mistral(original.module, tmp_path / "source", form))
    assert (model.layout, model.generation.bos_id, model.generation.stop_ids) == ("mistral", 1, (2,))
    assert_is_model(model, original, tmp_path / "out")


def test_a_repository_with_both_layouts_is_read_natively_only_if_that_file_is_named(tmp_path):
    original = tiny("mistral")
    source = write_mistral(original.module, shutil.copytree(original.path, tmp_path / "source"))
    assert weightcast.load(source).layout == "hf"
    assert weightcast.load(source / "consolidated.safetensors").layout == "mistral"


@pytest.mark.parametrize(("window", "theta"), [(4096, 1e4), (None, 1e6)])
def test_a_missing_rope_base_is_a_reported_guess(tmp_path, window, theta):
    model = weightcast.load(write_mistral(tiny("mistral").module, tmp_path, rope_theta=None, sliding_window=window))
    assert model.config.layers[0].attention.rope.theta == theta
    assert any('overrides={"rope_theta"' in warning for warning in model.warnings)
    assert weightcast.load(tmp_path, overrides={"rope_theta": 7}).config.layers[0].attention.rope.theta == 7


def test_a_value_head_is_left_out_with_a_warning(tmp_path):
    source = write_mistral(tiny("mistral").module, tmp_path)
    edit_tensors(source / "consolidated.safetensors", lambda tensors: tensors | {"v_head.weight": torch.ones(1, 8)})
    assert any("are left out: v_head.weight" in warning for warning in weightcast.load(source).warnings)


def test_a_list_of_windows_repeats_over_the_layers(tmp_path):
    model = weightcast.load(write_mistral(tiny("mistral").module, tmp_path, _sliding_window=[None, 11]))
    assert [layer.attention.window for layer in model.config.layers] == [None, 11, None]


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"vision_encoder": {"hidden_size": 8}}, "vision_encoder"),
        ({"lora": {"rank": 8}}, "lora"),
        ({"yarn": {"factor": 4}}, "yarn"),
        ({"moe": {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1}}, "num_shared_experts"),
    ],
)
def test_keys_that_change_the_model_are_refused(tmp_path, params, named):
    with pytest.raises(weightcast.UnsupportedError, match=named):
        weightcast.load(write_mistral(tiny("mistral").module, tmp_path, **params))

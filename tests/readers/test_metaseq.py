import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import weightcast
from oracles.layouts import assert_is_model, assert_same_weights, edit_torch_file
from support.layouts import write_flat_metaseq, write_named_metaseq, write_restored_metaseq
from support.models import HEADS, HIDDEN, tiny
from weightcast import InputError

HEAD_COUNT = {"num_attention_heads": HEADS}


@pytest.fixture
def opt():
    return tiny("opt", vocab_size=336)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("per_layer", [False, True], ids=["one flat tensor", "one per layer"])
@pytest.mark.parametrize("described", [True, False], ids=["metadata", "no metadata"])
@pytest.mark.parametrize(("parts", "shards"), [(2, 11), (4, 1)], ids=["raw", "2022"])
def test_flat_parameters_give_the_original(opt, source, out, parts, shards, per_layer, described):
    """Eleven shards leave padding, and sort differently as text."""
    report = assert_is_model(write_flat_metaseq(opt.module, source, parts, shards, per_layer, described), opt, out)
    assert any("vocab_size" in warning for warning in report.warnings) != described
    assert json.loads((out / "config.json").read_text())["bos_token_id"] == 2


@pytest.mark.parametrize("parts", [1, 2])
def test_named_parts_give_the_original_despite_stale_metadata(opt, source, out, parts):
    assert_is_model(write_named_metaseq(opt.module, source, parts), opt, out)


@pytest.mark.parametrize("case", ["opt", "opt-350m"])
def test_a_consolidated_file_needs_only_its_head_count(source, out, case):
    original = tiny(case)
    write_restored_metaseq(original.module, source)
    with pytest.raises(InputError, match=r'overrides=\{"num_attention_heads"'):
        weightcast.load(source)
    assert_is_model(source / "restored.pt", original, out, overrides=HEAD_COUNT)


def test_flat_350m_is_read_by_its_metadata_and_never_by_a_guessed_order(opt, source, out):
    original = tiny("opt-350m")
    assert_is_model(write_flat_metaseq(original.module, source, 1, fused=False), original, out)
    write_flat_metaseq(opt.module, source, 1, described=False, fused=False)
    edit_torch_file(source / "reshard-model_part-0.pt", lambda saved: setattr(saved["cfg"]["model"], "arch", "gpt"))
    with pytest.raises(InputError, match="no shard_metadata to give their order"):
        weightcast.load(source)


def test_sizes_can_all_come_from_set(opt, source, out):
    write_flat_metaseq(opt.module, source, described=False, cfg=False)
    with pytest.raises(InputError, match=r"do not add up.*overrides="):
        weightcast.load(source)
    sizes = {"hidden_size": HIDDEN, "ffn_dim": 272, "num_hidden_layers": 3, "max_position_embeddings": 128}
    assert_is_model(source, opt, out, overrides=sizes | HEAD_COUNT | {"vocab_size": 336})


def write_hollow(folder, parts, lengths):
    folder.mkdir()
    for part in range(parts):
        model = {key: torch.ones(1).expand(length) for key, length in lengths.items()}
        torch.save({"model": model}, folder / f"reshard-model_part-{part}.pt")
    return folder


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize(
    ("layers", "hidden", "heads", "parts", "root", "layer"),
    [
        (12, 768, 12, 2, 20_880_384, 3_546_240),
        (32, 2560, 32, 4, 37_427_200, 19_680_640),
        (96, 12288, 96, 8, 102_432_768, 226_576_896),
    ],
    ids=["125m", "2.7b", "175b"],
)
def test_published_sizes_are_told_from_their_lengths(source, layers, hidden, heads, parts, root, layer, per_layer):
    lengths = {f"decoder.layers.{index}.flat_param_0": layer for index in range(layers) if per_layer}
    model = weightcast.load(
        write_hollow(source, parts, lengths | {"flat_param_0": root + (0 if lengths else layers * layer)})
    )
    config = model.config
    assert (len(config.layers), config.hidden_size, config.layers[0].attention.heads) == (layers, hidden, heads)
    assert (config.vocab_size, config.context) == (50272, 2048)
    assert any(f"assumed {heads}" in warning for warning in model.warnings)
    (source / f"reshard-model_part-{parts - 1}.pt").unlink()
    with pytest.raises(InputError, match=rf"weight files: reshard-model_part-{parts - 1}\.pt\."):
        weightcast.load(source)


@pytest.mark.parametrize("described", [True, False])
def test_the_parameter_count_must_add_up(opt, source, described):
    write_flat_metaseq(opt.module, source, described=described)
    for file in source.iterdir():
        edit_torch_file(file, lambda saved: saved["model"].update(flat_param_0=saved["model"]["flat_param_0"][:-5]))
    with pytest.raises(InputError, match=r"sizes call for|do not add up"):
        weightcast.load(source)


@pytest.mark.parametrize("gone", ["0-shard0", "0-shard1", "?-shard2", "1-shard?"])
def test_missing_shards_are_listed_even_the_last(opt, source, gone):
    files = sorted(write_flat_metaseq(opt.module, source, 2, 3).glob(f"*part-{gone}.pt"))
    for file in files:
        file.unlink()
    with pytest.raises(InputError, match=f"6 weight files: {', '.join(file.name for file in files)}\\."):
        weightcast.load(source)


def test_a_missing_named_part_is_listed(opt, source):
    (write_named_metaseq(opt.module, source) / "reshard-model_part-1.pt").unlink()
    with pytest.raises(InputError, match=r"weight files: reshard-model_part-1\.pt"):
        weightcast.load(source)


def test_a_bad_shard_stops_the_export_before_it_writes(opt, source, out):
    file = write_flat_metaseq(opt.module, source, 2, 3) / "checkpoint_last-model_part-1-shard1.pt"
    edit_torch_file(file, lambda saved: saved["model"].update(flat_param_0=torch.ones(9)))
    with pytest.raises(InputError, match=f"{file.name} has 9 values"):
        weightcast.export(source, out, target="hf")
    assert list(out.parent.iterdir()) == [source]


def test_one_of_several_checkpoints_must_be_named(opt, source):
    write_restored_metaseq(opt.module, write_named_metaseq(opt.module, source))
    with pytest.raises(InputError, match=r"several checkpoints: reshard-model_part-0\.pt, restored\.pt"):
        weightcast.load(source)
    assert weightcast.load(source / "reshard-model_part-1.pt").config.vocab_size == 336


def test_training_settings_are_followed(opt, source):
    config = weightcast.load(
        write_named_metaseq(opt.module, source, activation_fn="gelu", no_scale_embedding=False)
    ).config
    assert (config.layers[0].mlp.activation, config.embedding.scale) == ("gelu-tanh", HIDDEN**0.5)
    with pytest.raises(weightcast.UnsupportedError, match="no learned positions"):
        weightcast.load(write_named_metaseq(opt.module, source, alibi=True))


def test_gpt2s_tokenizer_is_never_taken_for_opts(opt, source):
    write_named_metaseq(opt.module, source)
    (source / "gpt2-merges.txt").write_text("#version: 0.2\n")
    (source / "gpt2-vocab.json").write_text(json.dumps({"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3, "a": 4}))
    assert weightcast.load(source).tokenizer.encode("a") == [2, 4]
    (source / "gpt2-vocab.json").write_text(json.dumps({"a": 64, "<|endoftext|>": 50256}))
    model = weightcast.load(source)
    assert model.tokenizer is None
    assert "GPT-2's ids" in model.warnings[-1]


def test_lazy_shards_can_be_sent_to_another_machine(opt, source):
    tensor = weightcast.load(write_flat_metaseq(opt.module, source, 2, 3))["layers.2.mlp.down.weight"]
    expected = opt.module.model.decoder.layers[2].fc2.weight.detach().numpy()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tensor))[5:9, 100:200].numpy(), expected[5:9, 100:200])


UNDER_256_DESCRIPTORS = """
import resource, sys, weightcast
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
weightcast.export(*sys.argv[1:], target="hf")
assert "torch" not in sys.modules
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit.")
def test_992_files_open_under_a_limit_of_256_descriptors(opt, source, out):
    write_flat_metaseq(opt.module, source, 8, 124, per_layer=True)
    subprocess.run([sys.executable, "-c", UNDER_256_DESCRIPTORS, source, out], check=True)
    assert_same_weights(*(load_file(folder / "model.safetensors") for folder in (out, opt.path)))

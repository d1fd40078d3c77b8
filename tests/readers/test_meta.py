import base64
import json

import pytest
import torch

import weightcast
from oracles.layouts import assert_is_model, edit_torch_file
from support.layouts import write_meta
from support.models import LLAMA3, tiny
from weightcast import InputError, UnsupportedError


@pytest.fixture
def llama():
    return tiny("llama", vocab_size=336)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(("parts", "embedding_axis"), [(1, 0), (2, 0), (2, 1), (4, 0), (4, 1)])
def test_parts_join_to_the_original(llama, source, out, parts, embedding_axis):
    """At four parts the two kv heads are repeated. params.json gives a vocabulary of -1."""
    report = assert_is_model(write_meta(llama.module, source, parts, embedding_axis), llama, out)
    assert ["max_position_embeddings" in warning for warning in report.warnings if "assumed" in warning] == [True]


@pytest.mark.parametrize(("parts", "tp"), [(4, 2), (2, 4)])
def test_resharding_gives_the_ranks_that_the_hugging_face_folder_gives(llama, source, tmp_path, parts, tp):
    for name, each in (("native", write_meta(llama.module, source, parts, 1)), ("hf", llama.path)):
        weightcast.export(each, tmp_path / name, target="trtllm", tp=tp, dtype="fp16")
    for file in (f"rank{rank}.safetensors" for rank in range(tp)):
        assert (tmp_path / "native" / file).read_bytes() == (tmp_path / "hf" / file).read_bytes()


def test_bfloat16_and_a_part_given_as_the_source(source, out):
    llama = tiny("llama", dtype="bfloat16", vocab_size=336)
    model = weightcast.load(write_meta(llama.module, source, 2, dtype=torch.bfloat16) / "consolidated.01.pth")
    assert (model.layout, model.dtype.name) == ("meta", "bfloat16")
    assert_is_model(model, llama, out)


def test_scaled_rope_is_applied(source, out):
    llama = tiny("llama", rope_scaling=LLAMA3 | {"original_max_position_embeddings": 8192}, rope_theta=5e5)
    assert_is_model(write_meta(llama.module, source, use_scaled_rope=True), llama, out)


def write_hollow(folder, parts=1, **params):
    """A model of real sizes whose tensors all repeat one stored value."""
    folder.mkdir()
    params = {"dim": 64, "n_layers": 1, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 32000} | params
    dim, kv_rows = params["dim"], params["dim"] // params["n_heads"] * params["n_kv_heads"] // parts
    layer = {"attention.wq": (dim // parts, dim), "attention.wo": (dim, dim // parts), "feed_forward.w2": (dim, 4)}
    layer |= dict.fromkeys(("attention.wk", "attention.wv"), (kv_rows, dim))
    layer |= dict.fromkeys(("feed_forward.w1", "feed_forward.w3"), (4, dim))
    layer |= dict.fromkeys(("attention_norm", "ffn_norm"), (dim,))
    shapes = {f"layers.{index}.{name}": shape for index in range(params["n_layers"]) for name, shape in layer.items()}
    shapes |= {"norm": (dim,), **dict.fromkeys(("tok_embeddings", "output"), (params["vocab_size"] // parts, dim))}
    state = {f"{name}.weight": torch.ones(1).expand(shape) for name, shape in shapes.items()}
    for part in range(parts):
        torch.save(state, folder / f"consolidated.{part:02}.pth")
    (folder / "params.json").write_text(json.dumps(params))
    return folder


LLAMA_31 = {"vocab_size": 128256, "rope_theta": 5e5, "use_scaled_rope": True}


@pytest.mark.parametrize(("dim", "layers", "factor"), [(2048, 16, 32), (3072, 28, 32), (4096, 32, 8), (8192, 80, 8)])
def test_the_rope_factor_is_a_reported_guess_that_set_overrides(source, dim, layers, factor):
    model = weightcast.load(write_hollow(source, dim=dim, n_layers=layers, **LLAMA_31))
    assert model.config.layers[0].attention.rope.scaling.factor == factor
    assert any(f"assumed {factor}" in warning and '{"rope_scaling.factor"' in warning for warning in model.warnings)
    model = weightcast.load(source, overrides={"rope_scaling.factor": 5})
    assert model.config.layers[0].attention.rope.scaling.factor == 5
    assert not any("rope" in warning for warning in model.warnings)


@pytest.mark.parametrize(
    ("params", "context", "theta", "bos", "stops"),
    [
        ({"norm_eps": 1e-6}, 2048, 1e4, 1, (2,)),
        ({"norm_eps": 1e-5}, 4096, 1e4, 1, (2,)),
        ({"rope_theta": 1000000, "vocab_size": 32016}, 16384, 1e6, 1, (2,)),
        ({"rope_theta": 5e5, "vocab_size": 128256}, 8192, 5e5, 128000, (128001, 128009)),
        (LLAMA_31, 131072, 5e5, 128000, (128001, 128008, 128009)),
    ],
    ids=["1", "2", "code", "3", "3.1"],
)
def test_the_generation_is_told_from_the_files(source, params, context, theta, bos, stops):
    model = weightcast.load(write_hollow(source, **params))
    assert (model.config.context, model.config.layers[0].attention.rope.theta) == (context, theta)
    assert (model.generation.bos_id, model.generation.stop_ids) == (bos, stops)
    model = weightcast.load(source, overrides={"max_position_embeddings": 999, "eos_token_id": 7})
    assert (model.config.context, model.generation.stop_ids) == (999, (7,))
    assert not any("context" in warning for warning in model.warnings)


def test_405b_in_sixteen_parts_has_eight_kv_heads(source):
    write_hollow(source, dim=16384, n_layers=126, n_heads=128, n_kv_heads=16, **LLAMA_31)
    assert weightcast.load(source).config.layers[0].attention.kv_heads == 8


def test_special_ids_follow_the_ranks_of_a_tiktoken_file(source):
    write_hollow(source, vocab_size=512)
    (source / "tokenizer.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(bytes([n])), n) for n in range(256))
    )
    model = weightcast.load(source)
    assert model.tokenizer.size == model.config.vocab_size == 512
    spellings = [model.tokenizer.spellings[id] for id in (model.generation.bos_id, *model.generation.stop_ids)]
    assert spellings == ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"]


def test_llama_2_has_its_tokenizer_one_folder_up_and_a_bad_one_does_not_stop_loading(source):
    (source.parent / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert weightcast.load(write_hollow(source)).tokenizer.origin == str(source.parent / "tokenizer.model")


def test_norms_that_drifted_give_those_of_part_0_and_a_warning(llama, source, out):
    write_meta(llama.module, source, 2)
    edit_torch_file(source / "consolidated.01.pth", lambda state: state["norm.weight"].add_(0.009))
    assert any("differ by up to 0.009" in warning for warning in assert_is_model(source, llama, out).warnings)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("norm.weight", r"norm\.weight in .*03\.pth differs.*not parts of one checkpoint"),
        ("layers.2.attention.wv.weight", r'Head 3 of layers\.2\.attention\.wv.*"num_key_value_heads": 4'),
    ],
)
def test_copies_that_are_none_fail_the_export(llama, source, out, name, message):
    write_meta(llama.module, source, 4)
    edit_torch_file(source / "consolidated.03.pth", lambda state: state[name].mul_(2))
    with pytest.raises(InputError, match=message):
        weightcast.export(source, out, target="hf")
    assert not out.exists()


def test_a_stored_head_is_tied_only_on_request_and_if_equal(llama, source, out):
    tied = tiny("llama-tied")
    assert not weightcast.load(write_meta(tied.module, source)).config.head.tied
    assert_is_model(source, tied, out, overrides={"tie_word_embeddings": True})
    with pytest.raises(InputError, match=r"output\.weight .* differs"):
        model = weightcast.load(write_meta(llama.module, source), overrides={"tie_word_embeddings": True})
        weightcast.export(model, out, target="hf", force=True)


@pytest.mark.parametrize("gone", [(0,), (1,), (3,), (1, 2, 3)])
def test_missing_parts_are_listed(llama, source, gone):
    write_meta(llama.module, source, 4)
    names = [f"consolidated.{part:02}.pth" for part in gone]
    for name in names:
        (source / name).unlink()
    with pytest.raises(InputError, match=f"4 weight files: {', '.join(names)}\\."):
        weightcast.load(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update({"layers.0.attention.extra.weight": torch.ones(2)}), r"no place for.*\.extra\."),
        (lambda state: state.pop("layers.1.ffn_norm.weight"), r"lacks.*layers\.1\.ffn_norm"),
        (lambda state: state.update({"layers.1.attention.wk.weight": torch.ones(7, 5)}), r"wk.*shape \[7, 5\]"),
    ],
)
def test_wrong_tensors_are_named(llama, source, change, message):
    edit_torch_file(write_meta(llama.module, source) / "consolidated.00.pth", change)
    with pytest.raises(InputError, match=message):
        weightcast.load(source)


def test_parts_of_different_models_are_refused(llama, source):
    write_meta(llama.module, source, 2)
    write_meta(llama.module, source, 1)
    with pytest.raises(InputError, match="not parts of one checkpoint"):
        weightcast.load(source)


def test_a_vocabulary_that_differs_from_the_embedding_gives_both_numbers(llama, source):
    with pytest.raises(InputError, match=r"336.*320"):
        weightcast.load(write_meta(llama.module, source, vocab_size=320))


@pytest.mark.parametrize("key", ["vision_chunk_size", "moe_args", "quantization_args", "lora_args"])
def test_other_kinds_of_llama_are_refused(source, key):
    with pytest.raises(UnsupportedError, match=key):
        weightcast.load(write_hollow(source, **{key: 1}))


def test_params_as_people_save_them(source):
    params = json.loads((write_hollow(source, **LLAMA_31) / "params.json").read_text())
    clean = weightcast.load(source).config
    odd = {"model": {key: str(value) for key, value in params.items()} | {"dim": 64.0, "norm_eps": None, "who": "me"}}
    (source / "params.json").write_text(json.dumps(odd, indent=1).replace("\n", "\r\n"), encoding="utf-16")
    model = weightcast.load(source)
    assert model.config == clean
    assert "ignores: who" in model.warnings[-1]
    (source / "params.json").write_text("<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(InputError, match=r"params\.json is an HTML"):
        weightcast.load(source)

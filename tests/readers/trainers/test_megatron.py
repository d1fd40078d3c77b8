"""Megatron-Core's two forms, for scripts/test-trainers. NeMo's and Bridge's YAML is written here, by their source."""

import json
import shutil

import pytest
import torch
import yaml

import weightcast
from support.trained import assert_computes, assert_exports, codes, config_file, copy_of, refusal, weights_in
from support.trainers import saved_by

STEP = "iter_0000007"
FORMS = {
    "llama": "llama",
    "llama-tied": "llama-tied",
    "llama-tp2-pp2": "llama",
    "llama-virtual": "llama",
    "qwen2-tp2-pp2": "qwen2",
    "mixtral-tp2-ep2": "mixtral",
    "qwen3-moe-pp2-ep2": "qwen3-moe",
}


@pytest.fixture(scope="module")
def saved():
    return saved_by("mcore")


@pytest.fixture(scope="module")
def llama(saved):
    return saved / "base" / "llama"


def change_file(file, change):
    state = torch.load(file, weights_only=False)
    change(state)
    torch.save(state, file)


def with_args(saved, tmp_path, **changes):
    step = copy_of(saved / "llama-tp2-pp2" / STEP, tmp_path)
    change_file(step / "common.pt", lambda state: vars(state["args"]).update(changes))
    return step


@pytest.mark.parametrize("suffix", ["", "-legacy"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_weights_bit_for_bit(saved, form, suffix, tmp_path):
    run, base = saved / f"{form}{suffix}", saved / "base" / FORMS[form]
    said = assert_exports(run, base, tmp_path / "out", "--config", base / "config.json")
    assert STEP in said and "differs" not in said


@pytest.mark.parametrize("form", FORMS)
def test_args_alone_give_the_model(saved, form):
    assert assert_computes(saved / form, saved / "base" / FORMS[form]).layout == "megatron"


def test_the_padding_is_kept_until_a_size_is_given(saved, llama, tmp_path):
    assert weightcast.load(saved / "llama")["embed.weight"].rows == 512
    assert_exports(saved / "llama-tp2-pp2", llama, tmp_path / "out", "--set", "vocab_size=331")


@pytest.mark.parametrize(
    ("args", "enough"),
    [({"vocab_size": 340}, 340), ({"make_vocab_size_divisible_by": 8}, 512)],
)
def test_trained_rows_are_not_cut_off_unasked(saved, llama, args, enough, tmp_path):
    step = with_args(saved, tmp_path, **args)
    assert f"--set vocab_size={enough} " in refusal(step, "--config", llama)
    for size in (enough, 331):
        assert weightcast.load(step, config=llama, overrides={"vocab_size": size})["embed.weight"].rows == size


def test_tokens_that_the_run_added_are_no_padding(saved, llama, tmp_path):
    step = with_args(saved, tmp_path)
    (step / "added_tokens.json").write_text('{"<tool>": 331, "</tool>": 332}')
    assert "--set vocab_size=333 " in refusal(step, "--config", llama)
    assert weightcast.load(step, config=llama, overrides={"vocab_size": 333}).tokenizer.id_of("</tool>") == 332


def test_args_beat_the_config(saved, llama, tmp_path):
    config = config_file(llama, tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 99.0}, eos_token_id=9)
    model = assert_computes(saved / "llama-tp2-pp2" / STEP, llama, config=config)
    assert codes(model) == ["config-from-run"] and "theta is 5000.0, not 99.0" in model.warnings[0]
    assert (model.config.vocab_size, model.generation.stop_ids) == (331, (9,))
    other = weightcast.load(saved / "llama-tp2-pp2", config=config, overrides={"rope_theta": 99})
    assert other.config.layers[0].attention.rope.theta == 99


@pytest.mark.parametrize("form", ["llama", "llama-tied"])
def test_args_say_whether_the_head_is_tied(saved, form, tmp_path):
    base = saved / "base" / form
    assert_computes(saved / form, base, config=config_file(base, tmp_path, tie_word_embeddings=form == "llama"))


@pytest.mark.parametrize(
    ("form", "kept", "lost"),
    [
        ("llama-tp2-pp2", "mp_rank_01_000", "mp_rank_00_000"),
        ("llama-tp2-pp2", "mp_rank_00_001", "mp_rank_01_001"),
        ("mixtral-tp2-ep2", "mp_rank_00_001", "mp_rank_00_000"),
    ],
)
def test_a_rank_that_is_there_twice_is_refused(saved, form, kept, lost, tmp_path):
    step = copy_of(saved / f"{form}-legacy" / STEP, tmp_path)
    shutil.copytree(step / kept, step / lost, dirs_exist_ok=True)
    assert "there twice" in refusal(step)


def test_gains_that_are_stored_less_one(saved, llama, tmp_path):
    model = weightcast.load(with_args(saved, tmp_path, apply_layernorm_1p=True))
    assert (model["final_norm.weight"].numpy() == weights_in(llama)["model.norm.weight"].numpy() + 1).all()


def test_the_default_dtype_is_the_one_trained(saved, tmp_path):
    step = with_args(saved, tmp_path, bf16=True)
    assert weightcast.export(step, tmp_path / "out", "trtllm").options["dtype"] == "bf16"


@pytest.mark.parametrize(
    "setting",
    [
        {"moe_mlp_glu_interleave_size": 32},
        {"moe_router_score_function": "sigmoid"},
        {"multi_latent_attention": True},
        {"position_embedding_type": "yarn"},
    ],
)
def test_settings_that_change_the_meaning_are_refused(saved, llama, setting, tmp_path):
    assert next(iter(setting)) in refusal(with_args(saved, tmp_path, **setting), "--config", llama)


def test_args_without_the_rope_ask_for_a_config(saved, tmp_path):
    said = refusal(with_args(saved, tmp_path, rotary_base=None))
    assert "rotary_base" in said and "Add --config" in said


def test_args_inside_the_checkpoint(saved, llama, tmp_path):
    """As megatron-core 0.19 has them."""
    import io
    import pickle

    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

    step, name, item = copy_of(saved / "llama" / STEP, tmp_path), "common_state/shard_0_1", io.BytesIO()
    torch.save([torch.load(step / "common.pt", weights_only=False)], item)
    (step / "common.pt").unlink()
    (step / "__9_0.distcp").write_bytes(item.getvalue())
    metadata = torch.distributed.checkpoint.FileSystemReader(step).read_metadata()
    metadata.state_dict_metadata[name] = BytesStorageMetadata()
    metadata.storage_data[MetadataIndex(name)] = _StorageInfo("__9_0.distcp", 0, len(item.getvalue()))
    (step / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_computes(step, llama)


FIELDS = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 44,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "rotary_base": 5000,
    "seq_length": 128,
    "vocab_size": 331,
    "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
    "share_embeddings_and_output_weights": False,
}
WRAPPED = {
    "bridge": (".", "run_config.yaml", "model", "megatron.bridge.models.gpt_provider.GPTModelProvider", "tokenizer"),
    "nemo": (
        "weights",
        "context/model.yaml",
        "config",
        "nemo.collections.llm.Llama3Config8B",
        "context/nemo_tokenizer",
    ),
}


def wrapped(saved, tmp_path, trainer, encoding="utf-8", **changes):
    weights, file, key, target, tokenizer = WRAPPED[trainer]
    step = tmp_path / "step"
    shutil.copytree(saved / "llama-tp2-pp2" / STEP, step / weights)
    (step / weights / "common.pt").unlink()
    shutil.copytree(saved / "base" / "llama", step / tokenizer, ignore=shutil.ignore_patterns("model.*", "config.*"))
    text = yaml.safe_dump({key: FIELDS | {"_target_": target} | changes})
    (step / file).write_text(text, encoding=encoding, newline="\r\n")
    return step


@pytest.mark.parametrize(("trainer", "encoding"), [("bridge", "utf-8-sig"), ("nemo", "utf-16")])
def test_yaml_gives_the_config_and_a_folder_the_tokenizer(saved, llama, trainer, encoding, tmp_path):
    assert assert_computes(wrapped(saved, tmp_path, trainer, encoding), llama).tokenizer


def test_a_class_with_its_own_code_needs_a_config(saved, llama, tmp_path):
    step = wrapped(saved, tmp_path, "nemo", _target_="nemo.collections.llm.GemmaConfig2B")
    assert "code of its own" in refusal(step)
    assert_exports(step, llama, tmp_path / "out", "--config", llama)


def test_yaml_builds_no_objects(saved, tmp_path):
    step = wrapped(saved, tmp_path, "bridge")
    (step / "run_config.yaml").write_text("model: !!python/object:argparse.Namespace {}")
    assert "not plain YAML" in refusal(step)


def test_verls_folders(saved, llama, tmp_path):
    model = tmp_path / "run" / "global_step_7" / "actor" / "model"
    (shutil.copytree(saved / "llama-tp2-pp2" / STEP, model / "dist_ckpt") / "common.pt").unlink()
    shutil.copytree(llama, model / "huggingface", ignore=shutil.ignore_patterns("model.*"))
    assert_exports(tmp_path / "run", llama, tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["eos_token_id"] == 2


def test_transformer_engines_names_in_rank_files(saved, tmp_path):
    def as_transformer_engine(state):
        renamed = {}
        for name, tensor in state["model"].items():
            name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
            stem, is_expert, rest = name.partition("local_experts.")
            renamed[f"{stem}{rest[2:]}{rest[0]}" if is_expert else name] = tensor
        state["model"] = renamed

    run, base = copy_of(saved / "mixtral-tp2-ep2-legacy", tmp_path), saved / "base" / "mixtral"
    for file in run.rglob("*.pt"):
        change_file(file, as_transformer_engine)
    assert_exports(run, base, tmp_path / "out", "--config", config_file(base, tmp_path))


@pytest.mark.parametrize(
    ("rank", "change", "message"),
    [
        ("mp_rank_01_001", lambda state: state.update(iteration=8), "files of two steps"),
        ("mp_rank_00_000", lambda state: state.update(checkpoint_version=1.0), "checkpoint_version"),
        ("mp_rank_00_000", lambda state: state.pop("args"), "has no args"),
        ("mp_rank_01_001", None, "mp_rank_01_001"),
    ],
)
def test_unsound_rank_folders_are_refused(saved, rank, change, message, tmp_path):
    step = copy_of(saved / "llama-tp2-pp2-legacy" / STEP, tmp_path)
    if change:
        change_file(step / rank / "model_optim_rng.pt", change)
    else:
        shutil.rmtree(step / rank)
    assert message in refusal(step)

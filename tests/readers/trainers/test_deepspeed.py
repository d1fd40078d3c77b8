"""ZeRO checkpoints, as DeepSpeed saves them on three ranks."""

import shutil

import pytest
import torch

import weightcast
from support.trained import assert_computes, assert_exports, codes, config_file, copy_of, refusal, weights_in
from support.trainers import saved_by

OPTIMIZER = "zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.fixture(scope="module")
def saved():
    return saved_by("zero")


@pytest.fixture(scope="module")
def llama(saved):
    return saved / "base" / "llama"


@pytest.mark.parametrize(
    ("form", "case"),
    [
        *((f"stage-{stage}", "llama") for stage in (0, 1, 2, "2-padded", 3)),
        *((f"stage-{stage}-tied", "llama-tied") for stage in (2, 3)),
        *((f"stage-{stage}-frozen", "bf16") for stage in (2, 3)),
    ],
)
def test_each_form_gives_the_weights_bit_for_bit_in_the_dtype_trained(saved, form, case, tmp_path):
    base = saved / "base" / case
    config = config_file(base, tmp_path, dtype="float16")
    assert "which latest names" in assert_exports(saved / form, base, tmp_path / "out", "--config", config)


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_weights_that_were_not_saved_come_from_the_base(saved, stage, tmp_path):
    base, run = saved / "base" / "bf16", saved / f"stage-{stage}-without-frozen"
    assert "no values for 4 tensors" in assert_exports(run, base, tmp_path / "out", "--config", base)
    assert "model.embed_tokens.weight" in refusal(run, "--config", base / "config.json")


def test_frozen_weights_come_from_the_base_by_name(saved, tmp_path):
    base = copy_of(saved / "base" / "bf16", tmp_path)
    config_file(base, tmp_path, model_type="unheard_of").replace(base / "config.json")
    run = saved / "stage-3-without-frozen"
    assert "no values for 4 tensors" in assert_exports(run, base, tmp_path / "out", "--config", base)
    assert "without its frozen weights" in refusal(run, "--config", base / "config.json")


def test_a_run_with_all_its_weights_takes_none_from_a_deeper_base(saved, tmp_path):
    from support.models import tiny
    from support.trainers.common import SMALL

    deeper = tiny("llama", **SMALL | {"num_hidden_layers": 3}).path
    assert "lacks tensors" in refusal(saved / "stage-3", "--config", deeper)


@pytest.mark.parametrize("form", ["stage-3-lora", "stage-3-lora-only"])
def test_a_lora_is_merged_or_taken(saved, llama, form, tmp_path):
    adapter, run = saved / "base" / "adapter", copy_of(saved / form, tmp_path)
    shutil.copy(adapter / "adapter_config.json", run)
    assert_computes(run, llama, adapter, config=llama)
    assert "step-chosen" in codes(assert_computes(llama, llama, adapter, lora=run))


def test_the_trainers_folder_needs_no_flag_and_leaves_its_state_behind(saved, llama, tmp_path):
    step = shutil.copytree(saved / "stage-3", tmp_path / "run" / "checkpoint-2")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(llama / name, step)
    config_file(llama, tmp_path, model_type="unheard_of").replace(step / "config.json")
    assert "global_step2" in assert_exports(step.parent, llama, tmp_path / "out")
    expected = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "weightcast.json"}
    assert {file.name for file in (tmp_path / "out").iterdir()} == expected


def test_without_a_pointer_the_newest_whole_step_is_taken(saved, llama, tmp_path):
    run = copy_of(saved / "stage-3", tmp_path)
    (run / "latest").unlink()
    (run / "global_step2" / OPTIMIZER).unlink()
    assert "global_step1, the newest whole" in weightcast.load(run, config=llama).warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_pointer_that_an_editor_saved(saved, llama, encoding, tmp_path):
    run = copy_of(saved / "stage-3", tmp_path)
    (run / "latest").write_text("global_step1\r\n", encoding=encoding)
    assert "global_step1" in weightcast.load(run, config=llama).warnings[0]


@pytest.mark.parametrize(("tag", "message"), [("global_step9", "is not in"), ("../x", "leads out"), ("", "is not in")])
def test_a_pointer_to_nothing_is_refused(saved, llama, tag, message, tmp_path):
    run = copy_of(saved / "stage-3", tmp_path)
    (run / "latest").write_text(tag)
    assert message in refusal(run, "--config", llama)


def test_below_stage_3_the_model_file_is_enough(saved, llama, tmp_path):
    step = copy_of(saved / "stage-2" / "global_step1", tmp_path)
    (step / OPTIMIZER).unlink()
    assert OPTIMIZER in refusal(step, "--config", llama)
    for file in step.glob("*optim_states.pt"):
        file.unlink()
    assert_exports(step, llama, tmp_path / "out", "--config", llama)


def test_files_of_two_steps_are_refused(saved, llama, tmp_path):
    run = copy_of(saved / "stage-3", tmp_path)
    shutil.copy(run / "global_step1" / OPTIMIZER, run / "global_step2")
    assert "files of two steps" in refusal(run, "--config", llama)


@pytest.mark.parametrize(
    ("form", "kind", "kept", "lost"),
    [
        ("stage-1", "optim", 0, 1),
        ("stage-2", "optim", 1, 0),
        ("stage-3", "optim", 1, 0),
        ("stage-3", "optim", 0, 2),
        ("stage-3-frozen", "model", 1, 2),
    ],
)
def test_a_rank_that_is_there_twice_is_refused(saved, llama, form, kind, kept, lost, tmp_path):
    step = copy_of(saved / form / "global_step1", tmp_path)
    files = sorted(step.glob(f"*zero_pp_rank_*_{kind}_states.pt"))
    shutil.copy(files[kept], files[lost])
    assert "there twice" in refusal(step, "--config", llama)


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
def test_weights_that_were_not_gathered_lead_to_the_step(saved, llama, model_type, tmp_path):
    run = copy_of(saved / "stage-3", tmp_path)
    config_file(llama, tmp_path, model_type=model_type).replace(run / "config.json")
    stand_ins = {name: each if each.ndim == 1 else torch.empty(0) for name, each in weights_in(llama).items()}
    torch.save(stand_ins, run / "pytorch_model.bin")
    said = refusal(run)
    assert "ZeRO-3" in said and "global_step folder" in said
    assert_exports(run / "global_step2", llama, tmp_path / "out")


def test_a_file_of_another_run_is_refused(saved, llama, tmp_path):
    step = copy_of(saved / "stage-3" / "global_step1", tmp_path)
    shutil.copy(saved / "stage-3-tied" / "global_step1" / OPTIMIZER, step)
    assert "not all of one save" in refusal(step, "--config", llama)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("layer_01-model_00-model_states.pt", "pipeline"),
        ("layer_0_expert_3_mp_rank_00_model_states.pt", "expert"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "expert"),
        ("mp_rank_01_model_states.pt", "model parallelism"),
        ("zero_pp_rank_3_mp_rank_00_optim_states.pt", "two saves"),
    ],
)
def test_other_parallelisms_are_refused_by_their_files(saved, llama, name, message, tmp_path):
    step = copy_of(saved / "stage-2" / "global_step1", tmp_path)
    (step / name).touch()
    assert message in refusal(step, "--config", llama)


@pytest.mark.parametrize(
    ("state", "message"),
    [({"mp_world_size": 2}, "mp_world_size"), ({"ds_autoep_layers": [{}]}, "AutoEP"), ({"module": 3}, "damaged")],
)
def test_other_parallelisms_are_refused_by_their_state(llama, state, message, tmp_path):
    torch.save(state, tmp_path / "mp_rank_00_model_states.pt")
    assert message in refusal(tmp_path, "--config", llama)

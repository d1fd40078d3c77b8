"""DCP, its safetensors form and rank files, as torch, accelerate and transformers save them."""

import json
import pickle
import shutil

import pytest
import torch

import weightcast
from support.cli import run
from support.trained import assert_computes, assert_exports, codes, config_file, copy_of, refusal, weights_in
from support.trainers import saved_by
from weightcast.storage.local import LocalFile


@pytest.fixture(scope="module")
def saved():
    return saved_by("fsdp")


@pytest.fixture(scope="module")
def llama(saved):
    return saved / "base" / "llama"


@pytest.mark.parametrize(
    ("form", "case"),
    [
        *((form, "llama") for form in ("dcp", "dcp-nested", "dcp-rank-metadata", "dcp/.metadata", "safetensors")),
        *((form, "llama") for form in ("trainer", "accelerate-ranks", "accelerate-hybrid", "accelerate-full")),
        *((form, "even") for form in ("dcp-tp", "transformers-tp", "dcp-one-process", "plain.ckpt")),
        ("ranks-two-axes", "llama"),
        ("accelerate-tied", "llama-tied"),
        ("accelerate-experts", "mixtral"),
    ],
)
def test_each_form_gives_the_weights_bit_for_bit(saved, form, case, tmp_path):
    base = saved / "base" / case
    assert_exports(saved / form, base, tmp_path / "out", "--config", base / "config.json")


def test_a_config_that_was_saved_is_used(saved, tmp_path):
    assert_exports(saved / "transformers-tp", saved / "base" / "even", tmp_path / "out")


@pytest.mark.parametrize(
    ("target", "flags"), [("trtllm", ["--tp", 2]), ("yalm", []), ("opennmt", []), ("onnx", []), ("hf", [])]
)
def test_each_target_gets_the_bytes_of_the_original(saved, target, flags, tmp_path):
    base, name = saved / "base" / "even", {"yalm": "m.yalm", "opennmt": "m.pt"}.get(target, "m")
    original = run("export", target, base, tmp_path / "a" / name, *flags, "--json").json
    ours = run("export", target, saved / "dcp-tp", tmp_path / "b" / name, "--config", base, *flags, "--json").json
    assert ours["files"] == original["files"]


def test_verify_and_recipes_remember_the_config(saved, llama, tmp_path):
    config = config_file(llama, tmp_path)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f"source = '{saved / 'dcp'}'\nconfig = 'changed.json'\n[[export]]\ntarget = 'hf'\nout = 'out'\n")
    assert [weightcast.apply(recipe)[0].status for _ in range(2)] == ["written", "skipped"]
    assert weightcast.verify(tmp_path / "out").steps["values"].status == "passed"
    other = config_file(llama, tmp_path, rms_norm_eps=0.01)
    assert other == config and run("verify", tmp_path / "out").code == 3
    assert run("verify", tmp_path / "out", "--config", llama).code == 0
    assert weightcast.apply(recipe)[0].status == "written"


def test_python_takes_a_config_object(saved, llama):
    assert_computes(saved / "dcp", llama, config=json.loads((llama / "config.json").read_text()))


def test_without_a_config_the_flag_is_named(saved, tmp_path):
    assert "Add --config" in refusal(saved / "dcp")
    assert "has no config.json" in refusal(saved / "dcp", "--config", tmp_path)


def test_other_layouts_refuse_a_config(llama, tmp_path):
    weightcast.export(llama, tmp_path / "out", "trtllm")
    assert "use --set" in refusal(tmp_path / "out", "--config", llama)


def test_the_saved_config_beats_another(saved, tmp_path):
    base = saved / "base" / "even"
    config = config_file(base, tmp_path, rms_norm_eps=0.01)
    [warning] = assert_computes(saved / "transformers-tp", base, config=config).warnings
    assert warning.code == "config-from-run" and "norm.eps is 1e-05, not 0.01" in warning


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
def test_the_default_dtype_is_the_declared_one(saved, llama, model_type, tmp_path):
    config = config_file(llama, tmp_path, dtype="bfloat16", model_type=model_type)
    report = weightcast.export(saved / "dcp", tmp_path / "half", "hf", config=config, verify=True)
    assert report.options["dtype"] == "bf16"
    ours = weights_in(tmp_path / "half")
    assert all(torch.equal(ours[name], each.bfloat16()) for name, each in weights_in(llama).items())
    assert_exports(saved / "dcp", llama, tmp_path / "full", "--config", config, "--dtype", "fp32")


def test_a_head_that_is_no_copy_is_not_tied(saved, llama, tmp_path):
    config = config_file(llama, tmp_path, tie_word_embeddings=True)
    result = run("export", "hf", saved / "dcp", tmp_path / "out", "--config", config)
    assert result.code == 2 and "tie_word_embeddings=false" in result.err


@pytest.mark.parametrize("form", ["accelerate-lora", "accelerate-lora-only"])
def test_a_lora_is_merged_or_taken(saved, llama, form, tmp_path):
    adapter, folder = saved / "base" / "adapter", copy_of(saved / form, tmp_path)
    assert "--set lora_alpha=N" in refusal(folder, "--config", llama)
    assert_computes(folder, llama, adapter, config=llama, overrides={"lora_alpha": 12})
    shutil.copy(adapter / "adapter_config.json", folder)
    model = assert_computes(folder, llama, adapter, config=llama)
    assert ("frozen-from-base" in codes(model)) == (form == "accelerate-lora-only")
    assert_computes(llama, llama, adapter, lora=folder)
    assert "would be merged twice" in refusal(folder, "--config", llama, "--lora", folder)


def test_a_lora_needs_its_base_and_a_base_is_no_lora(saved, llama):
    assert "holds only a LoRA" in refusal(saved / "accelerate-lora-only", "--config", llama / "config.json")
    assert "without a LoRA" in refusal(llama, "--lora", saved / "dcp")


def test_the_optimiser_is_never_read(saved, llama, tmp_path, monkeypatch):
    places = pickle.loads((saved / "dcp" / ".metadata").read_bytes()).storage_data
    adam = [place for index, place in places.items() if index.fqn.startswith("optimizer")]
    reads, read_into = [], LocalFile.read_into

    def recording(file, out, offset):
        reads.append((file.name, offset, offset + len(out)))
        read_into(file, out, offset)

    monkeypatch.setattr(LocalFile, "read_into", recording)
    weightcast.export(saved / "dcp", tmp_path / "out", "trtllm", config=llama, tp=2)
    assert any(name.endswith(".distcp") for name, *_ in reads) and adam
    for name, start, stop in reads:
        own = (place for place in adam if name.endswith(place.relative_path))
        assert not any(start < place.offset + place.length and place.offset < stop for place in own)


def test_the_newest_whole_step_is_taken_and_recorded(saved, llama, tmp_path):
    folder = copy_of(saved / "trainer", tmp_path)
    for step in (3, 100):
        shutil.copytree(saved / "accelerate-tied", folder / f"checkpoint-{step}")
    (folder / "checkpoint-100" / "pytorch_model_fsdp_0" / ".metadata").unlink()
    said = assert_exports(folder, llama, tmp_path / "out", "--config", llama)
    assert "checkpoint-20, the newest whole step (checkpoint-100 is newer" in said
    shutil.copytree(saved / "accelerate-tied", folder / "checkpoint-200")
    assert run("verify", tmp_path / "out").code == 0


def test_a_run_of_plain_steps_gives_its_newest(saved, llama, tmp_path):
    shutil.copytree(saved / "base" / "even", tmp_path / "run" / "checkpoint-9")
    assert not weightcast.load(tmp_path / "run").warnings
    shutil.copytree(llama, tmp_path / "run" / "checkpoint-10")
    assert "checkpoint-10" in assert_exports(tmp_path / "run", llama, tmp_path / "out")


@pytest.mark.parametrize(
    ("form", "missing", "message"),
    [
        ("dcp", "__1_0.distcp", "__1_0.distcp"),
        ("dcp", ".metadata", "did not finish"),
        ("dcp-rank-metadata", "__2.metadata", "__2.metadata"),
        ("accelerate-ranks", "pytorch_model_fsdp_0_rank1.bin", "rank1.bin"),
        ("accelerate-ranks", "pytorch_model_fsdp_0_rank2.bin", "rank2.bin"),
        ("ranks-two-axes", "model_world_size_4_rank_3.pt", "rank_3.pt"),
        ("safetensors", "shard-00002-model-00001-of-00001.safetensors", "shard-00002"),
        ("safetensors", "shard-00003-model-00001-of-00001.safetensors", "last rank"),
    ],
)
def test_a_missing_file_is_named(saved, llama, form, missing, message, tmp_path):
    folder = copy_of(saved / form, tmp_path)
    (folder / missing).unlink()
    assert message in refusal(folder, "--config", llama)


@pytest.mark.parametrize(
    ("form", "other", "file", "message"),
    [
        ("dcp", "dcp-rank-metadata", "__1_0.distcp", "of another save"),
        ("dcp-rank-metadata", "dcp", "__1_0.distcp", "not all of one save"),
        ("accelerate-ranks", "ranks-two-axes", "model_world_size_4_rank_0.pt", "two saves"),
        ("accelerate-ranks", "accelerate-hybrid", "pytorch_model_fsdp_0_rank1.bin", "lacks 1 of"),
    ],
)
def test_a_file_of_another_save_is_refused(saved, llama, form, other, file, message, tmp_path):
    folder = copy_of(saved / form, tmp_path)
    shutil.copy(saved / other / file, folder)
    assert message in refusal(folder, "--config", llama)


@pytest.mark.parametrize(
    ("form", "message"),
    [("ranks-strided", "_StridedShard"), ("ranks-partial", "Partial"), ("dcp-safetensors-items", "safetensors in")],
)
def test_forms_that_are_no_plain_boxes_are_refused(saved, llama, form, message):
    assert message in refusal(saved / form, "--config", llama)


NORM = "model.model.norm.weight"


def _drop_a_box(metadata):
    metadata.state_dict_metadata[NORM].chunks.pop(1)


def _widen_a_box(metadata):
    metadata.state_dict_metadata[NORM].chunks[0].sizes = torch.Size([12])


def _narrow_the_tensor(metadata):
    metadata.state_dict_metadata[NORM].size = torch.Size([30])


def _set_in_every_place(**fields):
    return lambda metadata: [vars(place).update(fields) for place in metadata.storage_data.values()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_drop_a_box, "leave a gap at [11]"),
        (_widen_a_box, "overlap at [11]"),
        (_narrow_the_tensor, "outside its shape"),
        (_set_in_every_place(relative_path="../__0_0.distcp"), "leads out of"),
        (_set_in_every_place(relative_path="/__0_0.distcp"), "leads out of"),
        (_set_in_every_place(transform_descriptors=["stream.zstd/1"]), "compressed (stream.zstd/1)"),
        (_set_in_every_place(offset=-1), "damaged"),
        (lambda metadata: metadata.storage_data.clear(), "damaged"),
    ],
)
def test_unsound_metadata_is_refused(saved, llama, change, message, tmp_path):
    file = copy_of(saved / "dcp", tmp_path) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    change(metadata)
    file.write_bytes(pickle.dumps(metadata))
    assert message in refusal(file.parent, "--config", llama)


def test_metadata_runs_no_code(saved, llama, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    file = copy_of(saved / "dcp", tmp_path) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    metadata.storage_meta = MakesAFile()
    file.write_bytes(pickle.dumps(metadata))
    assert_exports(file.parent, llama, tmp_path / "out", "--config", llama)
    assert not (tmp_path / "made").exists()


def test_a_plan_over_boxes_can_be_sent_to_workers(saved, llama):
    for form in ("dcp", "accelerate-ranks", "safetensors"):
        table = pickle.loads(pickle.dumps(weightcast.load(saved / form, config=llama)["embed.weight"]))
        assert (table.numpy() == weights_in(llama)["model.embed_tokens.weight"].numpy()).all()


def test_by_name_only_the_base_shows_a_missing_last_rank(saved, llama, tmp_path):
    folder, base = copy_of(saved / "safetensors", tmp_path), copy_of(llama, tmp_path)
    config_file(llama, tmp_path, model_type="unheard_of").replace(base / "config.json")
    assert not weightcast.load(folder, config=base).warnings
    (folder / "shard-00003-model-00001-of-00001.safetensors").unlink()
    assert "last rank" in refusal(folder, "--config", base)
    assert "last rank" in refusal(folder, "--config", base / "config.json")

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightcast
from support.folders import GONE, assert_computes, copied, edit_json, edit_tensors, refusal
from support.models import HEADS, HIDDEN, IDS, LAYERS, VOCAB, WIDTH, reference_logits, tiny

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


def rename(folder, *rules):
    def renamed(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    edit_tensors(folder / WEIGHTS, lambda tensors: {renamed(name): tensor for name, tensor in tensors.items()})


@pytest.fixture
def sharded(tmp_path):
    tiny().module.save_pretrained(tmp_path / "source", max_shard_size="1500KB")
    return tmp_path / "source"


def test_shards_are_read_from_the_folder_the_index_or_any_one_of_them(sharded):
    (sharded / "consolidated.safetensors").write_text("a second copy, which is never opened")
    (sharded / "training_args.bin").write_text("nor is this")
    for source in (sharded, sharded / INDEX, sharded / "config.json", next(sharded.glob("model-00002-*"))):
        assert_computes(source, tiny().logits())


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_show_a_tie_by_their_storage(zipped, tmp_path):
    source = copied(tmp_path, "llama-tied")
    (source / WEIGHTS).unlink()
    state = tiny("llama-tied").module.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert assert_computes(source, tiny("llama-tied").logits()).config.head.tied


@pytest.mark.parametrize("wrapper", ["", "_orig_mod."])
def test_sharded_torch_files(wrapper, tmp_path):
    source, state = copied(tmp_path), tiny().module.state_dict()
    state = {wrapper + name: tensor for name, tensor in state.items()}
    (source / WEIGHTS).unlink()
    homes = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(state)}
    for file in set(homes.values()):
        torch.save({name: state[name] for name in state if homes[name] == file}, source / file)
    edit_json(source / "pytorch_model.bin.index.json", weight_map=homes)
    assert_computes(source, tiny().logits())


def test_a_tensor_in_two_shards_is_refused_under_a_given_config_too(sharded):
    first, second = sorted(sharded.glob("model-*"))[:2]
    edit_tensors(first, lambda tensors: tensors | load_file(second))
    with pytest.raises(weightcast.InputError, match=f"is also in {second.name}"):
        weightcast.load(sharded, config=sharded / "config.json")


def test_a_variant_is_read_only_on_request(tmp_path):
    source = copied(tmp_path)
    variant = (source / WEIGHTS).rename(source / "model.fp16.safetensors")
    assert "model.fp16.safetensors, give that file as the source" in refusal(source, tmp_path)
    assert_computes(variant, tiny().logits())
    assert_computes(source, tiny().logits(), overrides={"transformers_weights": variant.name})


@pytest.mark.parametrize("case", ["llama-tied", "gpt2", "gpt1", "opt", "opt-350m"])
def test_a_model_saved_without_its_head_class(case, tmp_path):
    source = copied(tmp_path, case)
    rename(source, (r"^(model|transformer)\.", ""))
    assert_computes(source, tiny(case).logits())


def test_masks_are_dropped_and_biases_with_similar_names_are_not(tmp_path):
    source = copied(tmp_path, "gpt2")
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8) > 0, "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_tensors(source / WEIGHTS, lambda tensors: tensors | masks)
    assert_computes(source, tiny("gpt2").logits())


def test_opt_keeps_a_final_norm_under_its_first_name(tmp_path):
    source = copied(tmp_path, "opt")
    rename(source, (r"decoder\.final_layer_norm", "decoder.layer_norm"))
    assert_computes(source, tiny("opt").logits())


def test_a_stored_head_beats_a_config_that_says_tied(tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", tie_word_embeddings=True)
    assert not assert_computes(source, tiny().logits()).config.head.tied


def test_a_tied_head_alone_serves_as_the_embedding(tmp_path):
    source = copied(tmp_path, "llama-tied")
    rename(source, ("model.embed_tokens", "lm_head"))
    assert assert_computes(source, tiny("llama-tied").logits()).config.head.tied


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe"])
def test_experts_stacked_as_trainers_save_them(case, tmp_path):
    source, state = copied(tmp_path, case), tiny(case).module.state_dict()
    assert state["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    save_file(state, source / WEIGHTS)
    assert_computes(source, tiny(case).logits())


def fuse_qkv(folder, name, by_head):
    def fuse(tensors):
        for stem, kind in ((f"model.layers.{i}", kind) for i in range(LAYERS) for kind in ("weight", "bias")):
            parts = [tensors.pop(f"{stem}.self_attn.{part}_proj.{kind}") for part in "qkv"]
            heads = [part.unflatten(0, (HEADS if by_head else 1, -1)) for part in parts]
            tensors[f"{stem}.{name}.{kind}"] = torch.cat(heads, 1).flatten(0, 1)

    edit_tensors(folder / WEIGHTS, fuse)


def test_phi_with_qkv_interleaved_by_head(tmp_path):
    source = copied(tmp_path, "phi")
    fuse_qkv(source, "self_attn.query_key_value", by_head=True)
    assert_computes(source, tiny("phi").logits())


OLD_PHI = {
    "mixformer-sequential": [
        (r"model\.layers\.(\d+)", lambda match: f"layers.{int(match[1]) + 1}"),
        ("model.embed_tokens", "layers.0.wte"),
        ("model.final_layernorm", f"layers.{LAYERS + 1}.ln"),
        ("^lm_head", f"layers.{LAYERS + 1}.linear"),
    ],
    "phi-msft": [
        (r"model\.layers", "transformer.h"),
        ("model.embed_tokens", "transformer.embd.wte"),
        ("^lm_head", "lm_head.linear"),
        ("model.final_layernorm", "lm_head.ln"),
    ],
}


@pytest.mark.parametrize("model_type", [*OLD_PHI, "phi"])
def test_phi_as_its_own_code_saved_it(model_type, tmp_path):
    config = {"vocab_size": 384, "rope_theta": 1e4}
    source = copied(tmp_path, "phi", **config)
    fuse_qkv(source, "mixer.Wqkv", by_head=False)
    rules = OLD_PHI.get(model_type, OLD_PHI["phi-msft"])
    rename(source, ("input_layernorm", "ln"), ("self_attn.dense", "mixer.out_proj"), *rules)
    sizes = {"n_embd": HIDDEN, "n_head": HEADS, "n_layer": LAYERS, "n_inner": WIDTH, "rotary_dim": 8}
    (source / "config.json").write_text(json.dumps({"model_type": model_type, "vocab_size": VOCAB, **sizes}))
    (source / "generation_config.json").unlink()
    model = assert_computes(source, tiny("phi", **config).logits())
    assert (model.family, model.generation.stop_ids) == ("phi", (model.tokenizer.eos_id,))


@pytest.mark.parametrize("original_format", [True, False])
def test_gemma_3_with_vision_gives_its_text_model_and_says_so(original_format, tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = tiny("gemma3").module
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    whole = Gemma3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=original_format)
    model = assert_computes(tmp_path, reference_logits(whole, IDS))
    assert "Only the text model is read" in model.warnings[0]


def test_stop_ids_come_from_both_files_with_the_tokenizers_own_first(tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", eos_token_id=7, pad_token_id=-1, bos_token_id=4)
    edit_json(source / "generation_config.json", eos_token_id=[5, "2"], bos_token_id=GONE, temperature=0.6)
    generation = weightcast.load(source).generation
    assert (generation.stop_ids, generation.bos_id, generation.pad_id) == ((2, 5, 7), 4, None)
    assert generation.settings["temperature"] == 0.6
    assert weightcast.load(source, overrides={"eos_token_id": 9}).generation.stop_ids == (9,)


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "modeling_own.LlamaForCausalLM"}}, "modeling_own.LlamaForCausalLM"),
        ({"sliding_window": 11}, 'overrides={"model_type": "mistral"}'),
    ],
)
def test_signs_of_another_model_are_warned_of(config, warning, tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", **config)
    assert warning in " ".join(assert_computes(source, tiny().logits()).warnings)


def spelt_as(value, spell):
    if isinstance(value, dict):
        return {key: spelt_as(each, spell) for key, each in value.items()}
    return spell(value) if type(value) in (int, float) else value


@pytest.mark.parametrize(
    "spoil",
    [
        lambda values: json.dumps(values, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda values: json.dumps(values).encode("utf-16"),
        lambda values: json.dumps(spelt_as(values, float)).encode(),
        lambda values: json.dumps(spelt_as(values, str)).encode(),
        lambda values: json.dumps(dict.fromkeys(("rope_scaling", "quantization_config", "alibi")) | values).encode(),
    ],
)
def test_files_as_editors_save_them_give_the_same_export(spoil, sharded, tmp_path):
    edit_json(sharded / "generation_config.json", top_k=40, temperature=0.5, do_sample=True)
    weightcast.export(sharded, tmp_path / "clean", "hf")
    for file in sharded.glob("*.json"):
        file.write_bytes(spoil(json.loads(file.read_text())))
    weightcast.export(sharded, tmp_path / "odd", "hf")
    for name in ("generation_config.json", WEIGHTS):
        assert (tmp_path / "odd" / name).read_bytes() == (tmp_path / "clean" / name).read_bytes()
    odd, clean = (json.loads((tmp_path / each / "config.json").read_text()) for each in ("odd", "clean"))
    assert odd.pop("alibi", None) is None
    assert json.dumps(odd, sort_keys=True) == json.dumps(clean, sort_keys=True)


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "HTML"),
        (lambda data: data[:-40], "cut short|not valid JSON"),
        (lambda data: b"", "cut short|empty"),
    ],
)
def test_failed_downloads_are_named(name, spoil, cause, tmp_path):
    file = copied(tmp_path) / name
    file.write_bytes(spoil(file.read_bytes()))
    assert re.search(f"{name}.*({cause})", refusal(file.parent, tmp_path))


def test_missing_shards_are_listed(sharded, tmp_path):
    gone = sorted(sharded.glob("model-*"))[1:]
    for file in gone:
        file.unlink()
    assert f"missing: {', '.join(file.name for file in gone)}." in refusal(sharded, tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [(INDEX, f"{INDEX} is missing"), ("config.json", "has weights but no config.json")]
)
def test_a_missing_index_or_config(name, message, sharded, tmp_path):
    (sharded / name).unlink()
    assert message in refusal(sharded, tmp_path)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "..\\outside.safetensors"])
def test_a_shard_name_may_not_lead_out_of_its_folder(name, sharded, tmp_path):
    shutil.copy(tiny().path / WEIGHTS, tmp_path / "outside.safetensors")
    edit_json(sharded / INDEX, weight_map={UP: name.format(tmp_path)})
    assert "leads out of" in refusal(sharded, tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.pop(UP), f"lacks tensors that its config calls for: {UP}"),
        (lambda t: t | {UP.replace("weight", "bias"): torch.ones(WIDTH)}, "no place for: model.layers.1.mlp.up_proj.b"),
        (lambda t: t | {UP: t[UP].T}, rf"{UP} .* shape \[{HIDDEN}, {WIDTH}\], but .* \[{WIDTH}, {HIDDEN}\]"),
        (lambda t: t | {UP: t[UP].to(torch.int8)}, f"{UP} .*int8"),
        (lambda t: t | {UP: t[UP].to(torch.float8_e4m3fn)}, f"{UP} .*scale"),
        (lambda t: t[UP][5, 7].fill_(float("nan")), f"{UP} .* holds NaN"),
        (lambda t: t[UP][5, 7].fill_(1e5), f"{UP} .* overflows fp16.*--dtype bf16"),
        (lambda t: t.update({"score.weight": t.pop("lm_head.weight")[:2]}), "no lm_head.weight, but score.weight"),
        (lambda t: t | {"model.embed_tokens.weight": torch.ones(VOCAB + 2, HIDDEN)}, "vocab_size=333.*331"),
    ],
)
def test_faults_in_tensors_are_named_as_the_checkpoint_names_them(spoil, message, tmp_path):
    source = copied(tmp_path)
    edit_tensors(source / WEIGHTS, spoil)
    assert re.search(message, refusal(source, tmp_path, "--dtype", "fp16"))


def test_set_corrects_a_config_and_refuses_a_key_without_effect(tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", vocab_size=VOCAB - 2)
    assert_computes(source, tiny().logits(), overrides={"vocab_size": VOCAB})
    assert "Did you mean vocab_size?" in refusal(source, tmp_path, "--set", "vocabsize=331")


@pytest.mark.parametrize("key", ["rope_theta", "rope_parameters.rope_theta"])
def test_set_reaches_the_rope_base_under_either_name(key, tmp_path):
    weightcast.export(tiny().path, tmp_path / "both-spellings", "hf")
    for source in (tiny().path, tmp_path / "both-spellings"):
        model = weightcast.load(source, overrides={key: 7e5})
        assert model.config.layers[0].attention.rope.theta == 7e5


def test_set_switches_scaling_off_under_either_name(tmp_path):
    weightcast.export(tiny("llama-llama3").path, tmp_path / "both-spellings", "hf")
    for source in (tiny("llama-llama3").path, tmp_path / "both-spellings"):
        for overrides, factor in (({"rope_scaling": None}, None), ({"rope_scaling.factor": 32}, 32)):
            rope = weightcast.load(source, overrides=overrides).config.layers[0].attention.rope
            assert (rope.theta, getattr(rope.scaling, "factor", None)) == (5000, factor)

"""What travels to a Hugging Face folder when a model is known by name, and what is refused."""

import functools
import json
import re
import shlex

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import weightcast
from support.any_class import WRAPPERS, logits, tiny_of
from support.cli import run
from support.folders import GONE, assert_computes, copied, edit_json, edit_tensors, refusal
from support.models import HIDDEN, tiny, write_tokenizer
from weightcast.families import portable_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
CODE = "raise SystemExit('the code of a model was run')\n"
module_of = functools.cache(tiny_of)


def saved(folder, model_type, **options):
    module_of(model_type, WRAPPERS.get(model_type)).save_pretrained(folder, **options)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def codes_of(report):
    return [warning.code for warning in report.warnings]


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


def adapted(module, folder, **settings):
    model = get_peft_model(module, LoraConfig(**{"r": 2, "lora_alpha": 5} | settings))
    for parameter in model.parameters():
        parameter.data += torch.randn(parameter.shape) * 0.2 * parameter.requires_grad
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def reloaded(model_type, folder):
    model_class = type(module_of(model_type, WRAPPERS.get(model_type)))
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.fixture
def unknown(tmp_path):
    """A model of next year, with its own code, an odd quantisation and every kind of file."""
    folder = tmp_path / "source"
    (folder / "speech_tokenizer").mkdir(parents=True)
    (folder / "checkpoint-500").mkdir()
    torch.manual_seed(0)
    tensors = {
        "core.table.weight": torch.randn(64, 32).bfloat16(),
        "core.blocks.0.mix.weight": torch.randint(255, (32, 16), dtype=torch.uint8),
        "core.blocks.0.mix.gamma": torch.rand(32).bfloat16(),
        "core.blocks.0.up.weight": torch.randn(32, 32).to(torch.float8_e4m3fn),
        "core.blocks.0.up.weight_scale_inv": torch.rand(1, 1),
        "core.blocks.0.down.weight": torch.randn(32, 32).bfloat16(),
        "core.blocks.0.ssm.A_log": torch.randn(8).bfloat16(),
        "core.blocks.0.wide": torch.randn(8),
        "core.blocks.0.input_max": torch.tensor(torch.inf).bfloat16(),
        "core.lookup": torch.arange(5),
        "core.nothing": torch.zeros(0, 3).bfloat16(),
    }
    save_file(tensors, folder / WEIGHTS)
    save_file({"mtp.0.weight": torch.randn(4, 4)}, folder / "mtp.safetensors")
    config = {"model_type": "nova9", "architectures": ["Nova9ForCausalLM"], "torch_dtype": "bfloat16"}
    config |= {"auto_map": {"AutoModelForCausalLM": "modeling_nova.Nova9ForCausalLM"}, "limit": [0, float("inf")]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "nova"}}))
    (folder / "modeling_nova.py").write_text(CODE)
    for name in ("preprocessor_config.json", "generation_config.json", "speech_tokenizer/config.json"):
        (folder / name).write_text('{"top_k":   3}')
    for name in ("LICENSE", "README.md", "tiktoken.model", "optimizer.pt", "pytorch_model.bin", "checkpoint-500/x"):
        (folder / name).write_text(name)
    return folder


def test_an_unknown_model_keeps_every_byte_key_and_file(unknown, tmp_path):
    out = tmp_path / "out"
    report = weightcast.export(unknown, out, "hf", verify=True)
    assert (report.depth, codes_of(report)) == ("by name", ["own-code-copied"])
    assert config_of(out) == config_of(unknown)
    before, after = load_file(unknown / WEIGHTS), load_file(out / WEIGHTS)
    assert {name: bits(each) for name, each in after.items()} == {name: bits(each) for name, each in before.items()}
    copies = {file.name for file in report.files} - {"config.json", WEIGHTS}
    assert copies == {
        *("LICENSE", "generation_config.json", "modeling_nova.py", "mtp.safetensors", "preprocessor_config.json"),
        *("speech_tokenizer/config.json", "tiktoken.model"),
    }
    assert all((out / name).read_bytes() == (unknown / name).read_bytes() for name in copies)
    assert weightcast.export(unknown, out, "hf", force=True, dtype="fp16").status == "written"


def test_a_cast_leaves_codes_scales_and_delicate_tensors_alone(unknown, tmp_path):
    weightcast.export(unknown, tmp_path / "out", "hf", dtype="fp16", verify=True)
    before, after = load_file(unknown / WEIGHTS), load_file(tmp_path / "out" / WEIGHTS)
    cast = {name for name in before if bits(before[name]) != bits(after[name])}
    assert cast == {"core.table.weight", "core.blocks.0.down.weight", "core.nothing"}
    assert config_of(tmp_path / "out")["torch_dtype"] == "float16"
    edit_tensors(unknown / WEIGHTS, lambda tensors: tensors["core.table.weight"].fill_(1e6))
    assert re.search(r"core\.table\.weight .* overflows fp16", refusal(unknown, tmp_path, "--dtype", "fp16"))


@pytest.mark.parametrize(("target", "out"), [("trtllm", "a"), ("onnx", "a"), ("yalm", "a.yalm"), ("opennmt", "a.pt")])
def test_other_targets_name_the_type_and_point_to_hf(target, out, unknown, tmp_path):
    result = run("export", target, unknown, tmp_path / out)
    assert result.code == 2
    assert re.search("nova9.*export hf", result.err)


def test_run_refuses_it_in_the_same_words(unknown):
    assert re.search("nova9.*export hf", run("run", unknown, "--prompt", "a").err)


def test_set_reaches_the_config_and_a_new_key_is_named(unknown, tmp_path):
    report = weightcast.export(unknown, tmp_path / "out", "hf", overrides={"limit": 3, "limt": 4})
    assert config_of(tmp_path / "out") == config_of(unknown) | {"limit": 3, "limt": 4}
    assert "Did you mean limit?" in report.warnings[0]
    assert weightcast.verify(tmp_path / "out").ok


def test_another_tokenizer_replaces_all_files_of_the_old_one(unknown, tmp_path):
    report = weightcast.export(unknown, tmp_path / "out", "hf", tokenizer=tiny().path)
    assert "tiktoken.model" not in {file.name for file in report.files}
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == 2
    assert weightcast.verify(tmp_path / "out").steps["tokens"].status == "passed"


@pytest.mark.parametrize("fault", ["missing shard", "absent tensor", "twice"])
def test_shards_that_disagree_with_their_index_are_refused(fault, tmp_path):
    source = saved(tmp_path / "source", "mamba", max_shard_size="30KB")
    first, second = sorted(source.glob("model-*"))[:2]
    name, tensor = next(iter(load_file(second).items()))
    if fault == "missing shard":
        second.unlink()
    elif fault == "twice":
        edit_tensors(first, lambda tensors: tensors | {name: tensor})
    else:
        edit_tensors(second, lambda tensors: {key: each for key, each in tensors.items() if key != name})
    assert (second.name if fault == "missing shard" else name) in refusal(source, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda source: edit_json(source / "config.json", rope_parameters={"rope_type": "spiral", "rope_theta": 5.0}),
        lambda source: edit_tensors(source / WEIGHTS, lambda t: t | {"medusa_head.0.weight": torch.ones(4, 4)}),
    ],
)
def test_a_known_family_with_something_unmodelled_is_kept_as_it_is(change, tmp_path):
    change(source := copied(tmp_path))
    assert weightcast.export(source, tmp_path / "out", "hf", verify=True).depth == "by name"
    assert config_of(tmp_path / "out") == portable_config(config_of(source))
    assert load_file(tmp_path / "out" / WEIGHTS).keys() == load_file(source / WEIGHTS).keys()
    assert re.search("spiral|medusa_head", run("export", "trtllm", source, tmp_path / "ranks").err)


def test_a_modelled_family_loses_neither_its_further_heads_nor_its_keys(tmp_path):
    source = copied(tmp_path, "deepseek-v3")
    name = f"model.layers.{config_of(source)['num_hidden_layers']}.eh_proj.weight"
    edit_tensors(source / WEIGHTS, lambda tensors: tensors | {name: torch.randn(32, 64)})
    edit_json(source / "config.json", num_nextn_predict_layers=1, ep_size=1)
    report = weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert (report.depth, report.warnings) == ("modelled", ())
    assert config_of(tmp_path / "out") == portable_config(config_of(source))
    (tmp_path / "out" / "weightcast.json").unlink()
    edit_tensors(tmp_path / "out" / WEIGHTS, lambda tensors: tensors[name].zero_())
    with pytest.raises(weightcast.VerificationError, match="eh_proj"):
        weightcast.verify(tmp_path / "out", source)


def test_a_llama_keeps_unknown_keys_and_the_dtype_of_each_tensor(tmp_path):
    source, norm = copied(tmp_path, dtype="bfloat16"), "model.norm.weight"
    edit_json(source / "config.json", trained_by="me")
    edit_tensors(source / WEIGHTS, lambda tensors: tensors | {norm: torch.rand(HIDDEN)})
    weightcast.export(source, tmp_path / "out", "hf")
    before, after = load_file(source / WEIGHTS), load_file(tmp_path / "out" / WEIGHTS)
    assert all(before[name].dtype == after[name].dtype and torch.equal(before[name], after[name]) for name in before)
    assert config_of(tmp_path / "out")["trained_by"] == "me"


def test_an_embedding_model_is_kept_whole_and_refused_elsewhere(tmp_path):
    source = tmp_path / "source"
    tiny("qwen3", tie_word_embeddings=True).module.model.save_pretrained(source)
    (source / "1_Pooling").mkdir()
    edit_json(source / "1_Pooling" / "config.json", pooling_mode_lasttoken=True)
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]')
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert config_of(tmp_path / "out")["architectures"] == ["Qwen3Model"]
    assert (tmp_path / "out" / "1_Pooling" / "config.json").is_file()
    assert "an embedding model" in run("export", "trtllm", source, tmp_path / "ranks").err


@pytest.mark.parametrize("tied", [True, False])
def test_a_reward_model_and_its_adapter_are_named_and_the_advice_works(tied, tmp_path):
    base = tiny(tie_word_embeddings=tied).path
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=0)
    model = adapted(classifier, tmp_path / "adapter", task_type="SEQ_CLS", target_modules=["v_proj"])
    expected = logits(model)
    assert re.search("reward model.*merge_and_unload", refusal(base, tmp_path, "--lora", tmp_path / "adapter"))
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    message = run("export", "trtllm", tmp_path / "merged", tmp_path / "ranks").err
    assert re.search("reward model.*export hf", message) and not re.search("--set|remove", message)
    weightcast.export(tmp_path / "merged", tmp_path / "out", "hf")
    torch.testing.assert_close(logits(type(classifier).from_pretrained(tmp_path / "out")), expected, atol=1e-4, rtol=0)
    assert weightcast.verify(tmp_path / "out", reference="transformers").steps["logits"].status == "passed"


@pytest.mark.parametrize(
    "prefix", ["_orig_mod.", "pretrained_model.", "module._orig_mod.", "base_model.model.", "actor.llm.", "model."]
)
def test_a_wrappers_prefix_and_a_value_head_are_seen_through(prefix, tmp_path):
    source, head = copied(tmp_path), {"v_head.summary.weight": torch.ones(1, HIDDEN)}
    edit_tensors(source / WEIGHTS, lambda tensors: {prefix + name: each for name, each in tensors.items()} | head)
    assert codes_of(assert_computes(source, tiny().logits())) == ["tensors-left-out"]


def test_floats_under_a_left_over_quantization_config(tmp_path):
    source = copied(tmp_path)
    edit_json(source / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert_computes(source, tiny().logits())
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert "quantization_config" not in config_of(tmp_path / "out")


@pytest.mark.parametrize("target", ["hf", "trtllm", "onnx"])
def test_licences_travel_and_include_adds_other_files(target, tmp_path):
    source, licences = copied(tmp_path), {"LICENSE.txt", "NOTICE", "USE_POLICY.md", "MODEL_LICENSE"}
    (source / "docs").mkdir()
    for name in (*licences, "README.md", "docs/a b.png", "notes.txt"):
        (source / name).write_bytes(name.encode("utf-16"))

    def carried(*flags):
        assert run("export", target, source, tmp_path / "out", "--force", *flags).code == 0
        names = (*licences, "README.md", "docs/a b.png", "notes.txt")
        return {n for n in names if (file := tmp_path / "out" / n).exists() and file.read_bytes() == n.encode("utf-16")}

    assert carried() == licences
    assert carried("--include", "*.md", "--include", "docs") == licences | {"README.md", "docs/a b.png"}
    assert carried("--include", "**/*.png") == licences | {"docs/a b.png"}
    assert weightcast.verify(tmp_path / "out", checksums_only=True).ok


@pytest.mark.parametrize(("pattern", "message"), [("*.pdf", "matches no file"), ("../*", "matches no file")])
def test_a_pattern_that_matches_nothing_is_refused(pattern, message, tmp_path):
    assert message in refusal(tiny().path, tmp_path, "--include", pattern)


def test_include_never_brings_other_weights_or_goes_to_a_single_file(tmp_path):
    assert "mix up" in refusal(tiny().path, tmp_path, "--include", "*", "--max-shard-size", "1MB")
    assert "writes a file" in run("export", "yalm", tiny().path, tmp_path / "a.yalm", "--include", "*.json").err


@pytest.mark.parametrize("model_type", ["llava", "mistral3", "qwen3_5", "gemma3"])
def test_modalities(model_type, tmp_path):
    source = saved(tmp_path / "source", model_type)
    edit_json(source / "preprocessor_config.json", size=8)
    report = weightcast.export(source, tmp_path / "default", "hf")
    assert not report.warnings and "preprocessor_config.json" in {file.name for file in report.files}
    assert config_of(tmp_path / report.output) == portable_config(config_of(source))

    report = weightcast.export(source, tmp_path / "text", "hf", modalities="text")
    assert not report.warnings and "preprocessor_config.json" not in {file.name for file in report.files}
    text, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text", output_loading_info=True)
    assert not any(loading.values()) and config_of(tmp_path / "text")["architectures"] == [type(text).__name__]
    torch.testing.assert_close(logits(text), logits(reloaded(model_type, source)), atol=1e-4, rtol=0)
    assert weightcast.verify(tmp_path / "text").steps["values"].status == "passed"


def test_modalities_that_cannot_be_had_are_refused(tmp_path):
    assert "declared only for" in refusal(saved(tmp_path / "a", "qwen2_5_vl"), tmp_path, "--modalities", "text")
    result = run("export", "trtllm", saved(tmp_path / "b", "gemma3"), tmp_path / "ranks", "--modalities", "all")
    assert "--modalities text" in result.err


ADAPTERS = {
    "rslora": ("mamba", {"target_modules": ["in_proj", "x_proj"], "use_rslora": True}),
    "dora-and-saved": ("xglm", {"target_modules": ["fc1"], "use_dora": True, "modules_to_save": ["layer_norm"]}),
    "saved-with-bare-parameters": ("mamba", {"target_modules": ["1.mixer.in_proj"], "modules_to_save": ["0.mixer"]}),
    "tied-embedding": ("xglm", {"target_modules": ["embed_tokens"]}),
    "tied-head": ("gpt_neo", {"target_modules": ["lm_head"]}),
    "tied-head-of-a-wrapper": ("paligemma", {"target_modules": ["lm_head"]}),
    "tied-rows": ("gpt_neo", {"target_modules": ["c_fc"], "trainable_token_indices": [17, 5]}),
    "transposed-experts": ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    "experts-in-by-out": ("llama4", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_give_pefts_logits_from_files_and_from_memory(name, tmp_path):
    model_type, settings = ADAPTERS[name]
    source = saved(tmp_path / "source", model_type)
    model = adapted(reloaded(model_type, source), tmp_path / "adapter", **settings)
    expected = logits(model)
    assert (expected - logits(reloaded(model_type, source))).abs().max() > 0.01
    weightcast.export(source, tmp_path / "files", "hf", lora=tmp_path / "adapter", verify=True)
    weightcast.export(model, tmp_path / "memory", "hf", verify=True)
    for out in ("files", "memory"):
        torch.testing.assert_close(logits(reloaded(model_type, tmp_path / out)), expected, atol=2e-4, rtol=1e-3)


def test_lora_on_a_vision_towers_convolution(tmp_path):
    source = saved(tmp_path / "source", "llava")
    adapted(reloaded("llava", source), tmp_path / "adapter", target_modules=["patch_embedding"])
    weightcast.export(source, tmp_path / "out", "hf", lora=tmp_path / "adapter")
    merged = PeftModel.from_pretrained(reloaded("llava", source), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(reloaded("llava", tmp_path / "out").state_dict(), merged.state_dict())


def test_an_adapter_of_which_one_tensor_has_no_place_is_refused(tmp_path):
    source = saved(tmp_path / "source", "mamba")
    adapted(reloaded("mamba", source), tmp_path / "adapter", target_modules=["in_proj"])
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    edit_tensors(file, lambda tensors: {name.replace("layers.3", "layers.9"): each for name, each in tensors.items()})
    assert "does not have: backbone.layers.9" in refusal(source, tmp_path, "--lora", file.parent)


def test_the_printed_line_loads_the_folder(tmp_path):
    report = weightcast.export(saved(tmp_path / "source", "llava"), tmp_path / "out", "hf")
    _, _, code, path = shlex.split(report.usage[0])
    assert "LlavaForConditionalGeneration" in code
    exec(code.replace("sys.argv[1]", repr(path)), {})


PLANTED_BY_NAME = {
    "A_log is wrong": lambda out: edit_tensors(out / WEIGHTS, lambda t: t["core.blocks.0.ssm.A_log"].neg_()),
    r"mix\.weight .* its row 7": lambda out: edit_tensors(
        out / WEIGHTS, lambda t: t["core.blocks.0.mix.weight"][7].add_(1)
    ),
    "lacks core.lookup": lambda out: edit_tensors(out / WEIGHTS, lambda t: t.pop("core.lookup")),
    "the source lacks: more": lambda out: edit_tensors(out / WEIGHTS, lambda t: t | {"more": torch.ones(1)}),
    "limit is absent": lambda out: edit_json(out / "config.json", limit=GONE),
    "modeling_nova.py differs": lambda out: (out / "modeling_nova.py").write_text(""),
    "lacks the source's preprocessor_config": lambda out: (out / "preprocessor_config.json").unlink(),
    "lacks the source's tiktoken.model": lambda out: (out / "tiktoken.model").unlink(),
    "lacks the source's mtp.safetensors": lambda out: (out / "mtp.safetensors").unlink(),
    "generation_config.json": lambda out: edit_json(out / "generation_config.json", top_k=4),
}


@pytest.mark.parametrize("message", PLANTED_BY_NAME)
def test_verify_by_name_finds_planted_faults(message, unknown, tmp_path):
    weightcast.export(unknown, tmp_path / "out", "hf")
    (tmp_path / "out" / "weightcast.json").unlink()
    assert weightcast.verify(tmp_path / "out", unknown).steps["logits"].status == "not checked"
    PLANTED_BY_NAME[message](tmp_path / "out")
    with pytest.raises(weightcast.VerificationError, match=message.replace("A_log is", "A_log .* is")):
        weightcast.verify(tmp_path / "out", unknown)


def test_the_reference_compares_logits_and_never_runs_a_models_code(unknown, tmp_path):
    source = saved(tmp_path / "mamba", "mamba")
    write_tokenizer(source)
    adapted(reloaded("mamba", source), tmp_path / "adapter", target_modules=["in_proj"])
    for dtype, status in ((None, "passed"), ("bf16", "reported")):
        weightcast.export(source, tmp_path / "out", "hf", lora=tmp_path / "adapter", dtype=dtype, force=True)
        assert weightcast.verify(tmp_path / "out", reference="transformers").steps["logits"].status == status
    weightcast.export(unknown, tmp_path / "nova", "hf")
    assert weightcast.verify(tmp_path / "nova", reference="transformers").steps["logits"].status == "not checked"


def edit_config(**changes):
    return lambda out: edit_json(out / "config.json", **changes)


PLANTED = {
    "architectures": edit_config(architectures=["MistralForCausalLM"]),
    "tie_word_embeddings": edit_config(tie_word_embeddings=True),
    "config.json: bos_token_id": edit_config(bos_token_id=7),
    "config.json: eos_token_id": edit_config(eos_token_id=7),
    "rope_theta": edit_config(rope_theta=GONE),
    "generation_config.json: bos": lambda out: edit_json(out / "generation_config.json", bos_token_id=7),
    "generation_config.json: eos": lambda out: edit_json(out / "generation_config.json", eos_token_id=GONE),
    "end token": lambda out: edit_json(out / "tokenizer_config.json", eos_token="<|endoftext|>"),
    "decoder": lambda out: edit_json(out / "tokenizer.json", decoder=None),
    "no tokenizer": lambda out: (out / "tokenizer.json").unlink(),
    "template is missing": lambda out: edit_json(out / "tokenizer_config.json", chat_template=GONE),
    "quantization_config": edit_config(quantization_config=GONE),
}


@pytest.mark.parametrize("message", PLANTED)
def test_verify_reads_the_small_files_as_their_consumer_would(message, tmp_path):
    out, options = tmp_path / "out", {"quant": "fp8"} if message == "quantization_config" else {}
    weightcast.export(tiny().path, out, "hf", **options)
    (out / "weightcast.json").unlink()
    PLANTED[message](out)
    with pytest.raises(weightcast.VerificationError, match=message):
        weightcast.verify(out, tiny().path)


def test_an_export_whose_gains_were_rewritten_verifies(tmp_path):
    from weightcast.canonical import rewrite

    whole_gains = rewrite.fold_norm_offset(weightcast.load(tiny("gemma2").path))
    assert weightcast.export(whole_gains, tmp_path / "out", "hf", verify=True).verified


def test_a_model_whose_own_names_look_wrapped_keeps_them(unknown, tmp_path):
    (unknown / WEIGHTS).unlink()
    torch.save({"model.transformer.wte.weight": torch.ones(4, 4)}, unknown / "pytorch_model.bin")
    weightcast.export(unknown, tmp_path / "out", "hf")
    assert list(load_file(tmp_path / "out" / WEIGHTS)) == ["model.transformer.wte.weight"]


@pytest.mark.parametrize("model_type", ["gpt_neo", "deepseek_v3"])
def test_a_module_is_written_as_transformers_saves_it(model_type, tmp_path):
    """A tied head is stored once, and a modelled mixture's experts one by one."""
    module = module_of(model_type, None)
    weightcast.export(module, tmp_path / "out", "hf", verify=True)
    written, expected = (load_file(each / WEIGHTS) for each in (tmp_path / "out", saved(tmp_path / "a", model_type)))
    torch.testing.assert_close(written, expected, atol=0, rtol=0)


def test_an_adapter_on_plain_tensors_leaves_the_quantised_ones_as_they_are(unknown, tmp_path):
    a, b = torch.randn(2, 32), torch.randn(32, 2)
    (adapter := tmp_path / "adapter").mkdir()
    edit_json(adapter / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=4)
    save_file(
        {"core.blocks.0.down.lora_A.weight": a, "core.blocks.0.down.lora_B.weight": b},
        adapter / "adapter_model.safetensors",
    )
    weightcast.export(unknown, tmp_path / "out", "hf", lora=adapter, verify=True)
    before, after, name = (
        load_file(unknown / WEIGHTS),
        load_file(tmp_path / "out" / WEIGHTS),
        "core.blocks.0.down.weight",
    )
    torch.testing.assert_close(after.pop(name), (before.pop(name) + 2 * b @ a).bfloat16())
    assert all(bits(before[each]) == bits(after[each]) for each in before)
    edit_tensors(adapter / "adapter_model.safetensors", lambda t: {n.replace("down", "mix"): t[n] for n in t})
    assert "mix.weight, which is quantised" in refusal(unknown, tmp_path, "--lora", adapter)

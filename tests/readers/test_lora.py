import copy
import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import weightcast
from support.adapters import ADAPTERS, ADDED, ENDS, GROWN, adapted, prompt_for
from support.cli import run
from support.folders import assert_computes, copied, edit_json, edit_tensors, refusal
from support.models import HIDDEN, IDS, VOCAB, reference_logits, tiny
from support.sources import files_of, payload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def saved(folder, case="llama", saving=None, **settings):
    """An adapter's folder, and the logits of peft's own forward pass, which does not merge."""
    model = adapted(case, **settings)
    model.save_pretrained(folder, **{"save_embedding_layers": "added" in settings} | (saving or {}))
    return folder, reference_logits(model, prompt_for(model))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("plain"))


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain[0], tmp_path / "adapter")


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_merged_model_computes_what_peft_does(name, tmp_path):
    case, settings = ADAPTERS[name]
    folder, expected = saved(tmp_path, case, **settings)
    ids = [*IDS, *(ADDED if "added" in settings else [])]
    assert np.abs(expected[: len(IDS), :VOCAB] - tiny(case).logits()).max() > 0.05
    assert_computes(tiny(case).path, expected, ids, lora=folder)


def test_a_tied_model_stays_tied_unless_one_side_changes(tmp_path):
    for name, tied in (("token-rows-tied", True), ("grown-rows-tied", True), ("embedding-tied", False)):
        folder, _ = saved(tmp_path / name, "llama-tied", **ADAPTERS[name][1])
        assert weightcast.load(tiny("llama-tied").path, lora=folder).config.head.tied == tied


def test_trained_rows_reach_a_stored_copy_of_a_tied_head(tmp_path):
    source = copied(tmp_path, "llama-tied")
    edit_tensors(source / "model.safetensors", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]})
    folder, expected = saved(tmp_path / "adapter", "llama-tied", **ADAPTERS["token-rows-tied"][1])
    assert_computes(source, expected, lora=folder)


def test_a_head_that_differs_from_the_embedding_in_one_row_is_kept(tmp_path):
    source = copied(tmp_path, "llama-tied")
    head = load_file(source / "model.safetensors")["model.embed_tokens.weight"].clone()
    head[-1] += 1
    edit_tensors(source / "model.safetensors", lambda t: t | {"lm_head.weight": head})
    edit_json(source / "config.json", tie_word_embeddings=False)
    folder, _ = saved(tmp_path / "adapter", "llama-tied", **ADAPTERS["embedding-tied"][1])
    assert np.array_equal(weightcast.load(source, lora=folder).head.numpy(), head.numpy())


def test_trained_rows_alone_can_lengthen_a_tied_table_but_not_an_untied_head(tmp_path):
    options = {"saving": {"save_embedding_layers": False}, **ADAPTERS["grown-rows"][1]}
    folder, expected = saved(tmp_path / "tied", "llama-tied", **options)
    assert_computes(tiny("llama-tied").path, expected, [*IDS, *ADDED], lora=folder)
    folder, _ = saved(tmp_path / "untied", "llama", **options)
    assert "no output head of that size" in refusal(tiny().path, tmp_path, "--lora", folder)


def test_torch_files_and_raw_state_dicts(tmp_path):
    model = adapted("llama", use_dora=True, modules_to_save=["lm_head"])
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert_computes(tiny().path, reference_logits(model, IDS), lora=tmp_path)
    torch.save(model.state_dict(), tmp_path / "everything.pt")
    assert_computes(tiny().path, reference_logits(model, IDS), lora=tmp_path / "everything.pt")


@pytest.mark.parametrize(("name", "target", "out"), [("plain", "yalm", "a.yalm"), ("fused", "trtllm", "ranks")])
def test_the_base_may_have_any_layout(name, target, out, tmp_path):
    case, settings = ADAPTERS[name]
    folder, expected = saved(tmp_path / "adapter", case, **settings)
    weightcast.export(tiny(case).path, tmp_path / out, target, dtype="fp32")
    assert_computes(tmp_path / out, expected, lora=folder)


def test_the_export_has_the_dtype_of_the_base_and_is_rounded_once(plain, tmp_path):
    base = tiny(dtype="bfloat16")
    weightcast.export(base.path, tmp_path / "out", "hf", lora=plain[0])
    name = "model.layers.0.self_attn.q_proj.weight"
    a, b = (load_file(plain[0] / WEIGHTS)[f"{Q}.lora_{part}.weight"].double() for part in "AB")
    exact = base.module.state_dict()[name].double() + 12 / 5 * b @ a
    written = load_file(tmp_path / "out" / "model.safetensors")[name]
    assert written.dtype == torch.bfloat16
    assert (written != exact.bfloat16()).float().mean() < 1e-3


def test_the_bytes_do_not_depend_on_the_thread_count(tmp_path):
    folder, _ = saved(tmp_path / "adapter", use_dora=True)
    for threads in (1, 3):
        weightcast.export(tiny().path, tmp_path / str(threads), "trtllm", tp=2, lora=folder, threads=threads)
    assert payload(files_of(tmp_path / "1")) == payload(files_of(tmp_path / "3"))


def test_three_added_tokens_with_a_new_stop_token_at_tp_4(tmp_path):
    folder, expected = saved(tmp_path / "adapter", modules_to_save=ENDS, **GROWN)
    tokenizer = AutoTokenizer.from_pretrained(tiny().path)
    tokenizer.add_tokens([f"<fill{id}>" for id in range(len(tokenizer), VOCAB)])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<user>", "<bot>"]})
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.chat_template = "{% for m in messages %}<user>{{ m.content }}<stop>{% endfor %}<bot>"
    tokenizer.save_pretrained(folder)
    out = tmp_path / "out"
    assert run("export", "trtllm", tiny().path, out, "--tp", 4, "--lora", folder).code == 0
    assert json.loads((out / "config.json").read_text())["vocab_size"] == VOCAB + 3
    assert load_file(out / "rank3.safetensors")["lm_head.weight"].shape == (84, HIDDEN)
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [ADDED[2], 2]
    written = AutoTokenizer.from_pretrained(out)
    assert (written.eos_token_id, written.chat_template) == (ADDED[2], tokenizer.chat_template)
    assert_computes(out, expected, [*IDS, *ADDED])


def test_the_adapters_generation_config_beats_the_bases(adapter):
    edit_json(adapter / "generation_config.json", eos_token_id=[8, 9], temperature=0.3)
    model = weightcast.load(tiny().path, lora=adapter)
    assert (model.generation.stop_ids, model.generation.settings) == ((8, 9), {"temperature": 0.3})


@pytest.mark.parametrize("name", ["", CONFIG, WEIGHTS])
def test_an_adapter_is_no_source(name, adapter, tmp_path):
    edit_json(adapter / CONFIG, base_model_name_or_path="org/base")
    shutil.copy(tiny().path / "config.json", adapter)
    assert re.search("is a PEFT adapter.*'org/base'.*--lora", refusal(adapter / name, tmp_path))


def test_an_adapter_beside_the_model_is_merged_or_left_only_on_request(plain, adapter, tmp_path):
    shutil.copytree(tiny().path, adapter, dirs_exist_ok=True)
    assert f"add --lora {adapter}" in refusal(adapter, tmp_path)
    assert not assert_computes(adapter, plain[1], lora=adapter).warnings
    assert "is not merged" in assert_computes(adapter / "model.safetensors", tiny().logits()).warnings[0]


def test_a_config_as_an_editor_saves_it(plain, adapter):
    values = json.loads((adapter / CONFIG).read_text()) | {"r": 5.0, "lora_alpha": "12", "use_qalora": "false"}
    (adapter / CONFIG).write_bytes(json.dumps(values | {"rank_pattern": None}).encode("utf-16"))
    assert_computes(tiny().path, plain[1], lora=adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "alter the base weights"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_some_later_variant": True}, "use_some_later_variant"),
        ({"use_dora": True}, "do not match use_dora"),
        ({"r": 8}, "the rank 8, but its weights have rank 5"),
        ({"lora_alpha": None}, "gives no lora_alpha"),
        ({"rank_pattern": {"(": 5}}, "no valid pattern"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused(change, message, adapter, tmp_path):
    edit_json(adapter / CONFIG, **change)
    assert message in refusal(tiny().path, tmp_path, "--lora", adapter)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "q_proj are incomplete"),
        (lambda t: t | {"base_model.model.score.weight": torch.ones(2, HIDDEN)}, "does not have: score"),
        (lambda t: t | {f"{Q}.lora_A.other.weight": torch.ones(5, HIDDEN)}, "single, plain LoRA"),
        (lambda t: t | {f"{Q}.lora_E": torch.ones(5, 1)}, "lora_E"),
        (lambda t: t | {f"{Q}.base_layer.bias": torch.ones(HIDDEN)}, "the base has none"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(5, 64)}, r"lora_A.* shape \[5, 64\].*\[5, 192\]"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(0)}, "is empty"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(5, HIDDEN, 1)}, "lora_A"),
        (lambda t: t[f"{Q}.lora_B.weight"].fill_(float("nan")), r"lora_B\.weight .* holds NaN"),
        (lambda t: t[f"{Q}.lora_B.weight"].fill_(1e7), "with the adapter merged .* overflows fp16"),
        (lambda t: {}, "holds no tensors"),
    ],
)
def test_faults_in_an_adapters_tensors_are_named(spoil, message, adapter, tmp_path):
    edit_tensors(adapter / WEIGHTS, spoil)
    assert re.search(message, refusal(tiny().path, tmp_path, "--lora", adapter, "--dtype", "fp16"))


def test_an_adapter_of_another_model_or_half_of_one(adapter, tmp_path):
    assert "this phi3 model does not have" in refusal(tiny("phi3").path, tmp_path, "--lora", adapter)
    assert "Name one of its folders: adapter" in refusal(tiny().path, tmp_path, "--lora", tmp_path)
    (adapter / WEIGHTS).unlink()
    assert "neither adapter_model.safetensors" in refusal(tiny().path, tmp_path, "--lora", adapter)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """DoRA rescales all that came before it, so the order counts."""
    from peft import PeftModel

    first, _ = saved(tmp_path_factory.mktemp("first"), use_dora=True, target_modules=["v_proj", "up_proj"])
    second, _ = saved(tmp_path_factory.mktemp("second"), r=3, lora_alpha=20)
    merged = PeftModel.from_pretrained(copy.deepcopy(tiny().module), first).merge_and_unload()
    return first, second, reference_logits(PeftModel.from_pretrained(merged, second), IDS)


def test_two_adapters_are_merged_in_order_and_verified_again(two, tmp_path):
    first, second, expected = two
    out = tmp_path / "out"
    assert run("export", "hf", tiny().path, out, "--lora", first, "--lora", second).code == 0
    assert_computes(out, expected)
    assert_computes(tiny().path, expected, lora=[first, second])
    assert weightcast.verify(out, reference="transformers").steps["values"].status == "passed"
    for others in ([second, first], second):
        with pytest.raises(weightcast.VerificationError):
            weightcast.verify(out, lora=others)


def test_a_recipe_takes_a_list_of_adapters_and_notices_a_change_in_any(two, tmp_path):
    second = shutil.copytree(two[1], tmp_path / "second")
    lines = [f"source = '{tiny().path}'", f"lora = ['{two[0]}', 'second']", "[[export]]", "target = 'hf'", "out = 'o'"]
    (tmp_path / "recipe.toml").write_text("\n".join(lines))
    assert [weightcast.apply(tmp_path / "recipe.toml")[0].status for _ in range(2)] == ["written", "skipped"]
    assert_computes(tmp_path / "o", two[2])
    edit_json(second / CONFIG, lora_alpha=1)
    assert weightcast.apply(tmp_path / "recipe.toml")[0].status == "written"


def test_an_adapter_that_changes_nothing_is_named(adapter):
    edit_json(adapter / CONFIG, lora_alpha=0)
    (warning,) = assert_computes(tiny().path, tiny().logits(), lora=adapter).warnings
    assert (warning.code, str(adapter) in warning) == ("lora-alpha-zero", True)


def test_an_adapter_in_a_subfolder_is_named_and_the_advice_merges_it(plain, tmp_path):
    source = copied(tmp_path)
    shutil.copytree(plain[0], source / "lora_adapter")
    (warning,) = weightcast.load(source).warnings
    assert not assert_computes(source, plain[1], lora=re.search(r'lora="(\S+)"\.$', warning)[1]).warnings


def test_an_adapter_saved_from_a_compiled_model(plain, adapter):
    edit_tensors(adapter / WEIGHTS, lambda t: {n.replace(".layers", "._orig_mod.layers"): t[n] for n in t})
    assert_computes(tiny().path, plain[1], lora=adapter)


def test_an_mlx_lm_adapter(plain, tmp_path):
    """mlx-lm computes x @ W.T + scale * (x @ lora_a) @ lora_b."""
    pattern = r"base_model\.model\.(.*)\.lora_([AB])\.weight"
    names = {name: re.fullmatch(pattern, name) for name in load_file(plain[0] / WEIGHTS)}
    file = shutil.copy(plain[0] / WEIGHTS, tmp_path / "adapters.safetensors")
    edit_tensors(file, lambda t: {f"{match[1]}.lora_{match[2].lower()}": t[name].T for name, match in names.items()})
    edit_json(tmp_path / CONFIG, fine_tune_type="lora", lora_parameters={"rank": 5, "scale": 2.4, "dropout": 0.0})
    assert_computes(tiny().path, plain[1], lora=tmp_path)
    edit_json(tmp_path / CONFIG, fine_tune_type="dora")
    assert "mlx-lm adapter" in refusal(tiny().path, tmp_path, "--lora", tmp_path)


def test_the_advice_for_added_tokens_with_lora_on_the_head_alone_works(tmp_path):
    folder, _ = saved(tmp_path / "head", added=3, target_modules=["lm_head"])
    assert "modules_to_save" in refusal(tiny().path, tmp_path, "--lora", folder)
    folder, expected = saved(tmp_path / "both", added=3, target_modules=["lm_head"], modules_to_save=["embed_tokens"])
    assert_computes(tiny().path, expected, [*IDS, *ADDED], lora=folder)

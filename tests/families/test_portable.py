"""transformers 4, transformers 5 and TensorRT-LLM compute the same from an exported config."""

import json
import shutil

import numpy as np
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

import weightcast
from oracles.transformers4 import logits_and_resaved_configs
from support.folders import assert_computes
from support.models import IDS, LLAMA, reference_logits, tiny, write_tokenizer
from weightcast.families import portable_config

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
PLAIN = {"rope_type": "default"}


def by_layer(full, sliding):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


MODELLED = [
    ("granite", {"rope_parameters": PLAIN | {"rope_theta": 1e7}}),
    ("granite4-hybrid", {"mamba_n_groups": 1}),  # transformers 4 computes several groups otherwise.
    ("dbrx", {}),
    ("mpt", {}),
    ("gemma3", by_layer(LINEAR | {"rope_theta": 3e4}, PLAIN | {"rope_theta": 200.0})),
    ("olmo3", by_layer(YARN | {"rope_theta": 300.0}, PLAIN | {"rope_theta": 300.0})),
    ("gpt-neox", {"rope_parameters": LINEAR | {"rope_theta": 300.0, "partial_rotary_factor": 0.5}}),
    ("phi3-longrope", {}),
    ("stablelm", {"rope_parameters": PLAIN | {"rope_theta": 300.0, "partial_rotary_factor": 0.5}}),
]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def with_config(case, folder, **keys):
    shutil.copytree(tiny(case).path, folder)
    (folder / "config.json").write_text(json.dumps(config_of(folder) | keys))
    return folder


def known_by_name(folder):
    config = AutoConfig.for_model("arcee", **LLAMA | {"rope_parameters": YARN | {"rope_theta": 300.0}})
    module = AutoModelForCausalLM.from_config(config).eval()
    module.load_state_dict({name: t for name, t in tiny().module.state_dict().items() if "gate_proj" not in name})
    module.save_pretrained(folder)
    write_tokenizer(folder)
    return folder, reference_logits(module, IDS)


def test_both_releases_compute_what_transformers_5_saved(tmp_path):
    sources = [(tiny(case, **config).path, tiny(case, **config).logits()) for case, config in MODELLED]
    sources.append(known_by_name(tmp_path / "arcee"))
    folders = [tmp_path / f"out-{source.name}" for source, _ in sources]
    for (source, _), folder in zip(sources, folders, strict=True):
        weightcast.export(source, folder, "hf", verify=True)
    in_4 = logits_and_resaved_configs(folders, IDS, tmp_path)
    for (_, expected), folder, (older, _) in zip(sources, folders, in_4, strict=True):
        newer = reference_logits(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), IDS)
        np.testing.assert_allclose([older, newer], [expected] * 2, atol=5e-4, err_msg=folder.name)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 3e4, "rope_local_base_freq": 200.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        by_layer(LINEAR | {"rope_theta": 3e4}, PLAIN | {"rope_theta": 200.0}),
    ],
    ids=["saved by 4", "saved by 5"],
)
def test_gemma_3_has_only_the_spelling_that_tensorrt_llm_takes(rope, wrapped):
    config = {"model_type": "gemma3", "text_config": rope} if wrapped else {"model_type": "gemma3_text", **rope}
    written = portable_config(config)
    assert "rope_parameters" not in json.dumps(written)
    read = AutoConfig.for_model(**written).get_text_config().rope_parameters
    assert read["full_attention"].items() >= (LINEAR | {"rope_theta": 3e4}).items()
    assert read["sliding_attention"] == PLAIN | {"rope_theta": 200.0}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "olmo3", "rope_theta": 300.0}, by_layer(*[PLAIN | {"rope_theta": 300.0}] * 2)),
        ({"model_type": "gpt_neox", "rope_theta": 300.0}, {"rope_parameters": {"rope_theta": 300.0}}),
        ({"model_type": "dbrx", "attn_config": {"rope_theta": 300.0}}, {"rope_parameters": {"rope_theta": 300.0}}),
        (
            {"model_type": "gemma3_text", **by_layer(PLAIN | {"rope_theta": 9.0}, LINEAR | {"rope_theta": 8.0})},
            by_layer(PLAIN | {"rope_theta": 9.0}, LINEAR | {"rope_theta": 8.0}),
        ),
    ],
    ids=lambda value: value.get("model_type", ""),
)
def test_transformers_5_is_told_what_the_older_keys_leave_open(config, expected):
    read = AutoConfig.for_model(**portable_config(config)).rope_parameters
    assert read.items() >= expected["rope_parameters"].items()


def test_the_parts_of_a_wrapper_are_respelled_once_and_for_all():
    rope = PLAIN | {"rope_theta": 300.0, "mrope_section": [2, 1, 1]}
    saved = json.loads(AutoConfig.for_model("qwen3_vl_moe", text_config={"rope_parameters": rope}).to_json_string())
    before = json.dumps(saved)
    written = portable_config(saved)
    text = written["text_config"]
    assert (text["rope_theta"], text["rope_scaling"]["mrope_section"]) == (300.0, [2, 1, 1])
    assert text["tie_word_embeddings"] is False and text["num_experts"] == text["num_local_experts"]
    assert portable_config(written) == written and json.dumps(saved) == before


def test_a_wrappers_default_does_not_tie_a_head_that_its_text_config_keeps_apart():
    saved = json.loads(AutoConfig.for_model("internvl").to_json_string())
    assert saved["tie_word_embeddings"] and not portable_config(saved)["text_config"]["tie_word_embeddings"]


def test_infinity_is_a_number_again():
    saved = json.loads(AutoConfig.for_model("mamba2").to_json_string())
    assert portable_config(saved)["time_step_limit"] == [0.0, float("inf")]


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("deepseek-v3", {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}),
        ("deepseek-v2", {"moe_layer_freq": 1, "scoring_func": "softmax"}),
    ],
)
def test_deepseek_has_the_keys_that_servers_read_whether_kept_or_written_anew(tmp_path, case, keys):
    weightcast.export(tiny(case).path, tmp_path / "model.yalm", "yalm", dtype="fp32")
    for source in (tiny(case).path, tmp_path / "model.yalm"):
        weightcast.export(source, tmp_path / "out", "hf", force=True, verify=True)
        assert config_of(tmp_path / "out").items() >= keys.items()


@pytest.mark.parametrize(
    ("case", "key"), [("qwen3-moe", "use_qk_norm"), ("qwen3", "qk_layernorm"), ("olmo2", "use_qk_norm")]
)
def test_a_key_that_repeats_what_the_family_always_has_is_harmless(tmp_path, case, key):
    assert_computes(with_config(case, tmp_path / "source", **{key: True}), tiny(case).logits())


def test_a_family_without_those_norms_is_still_not_modelled_with_that_key(tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match="use_qk_norm"):
        weightcast.export(with_config("llama", tmp_path / "source", use_qk_norm=True), tmp_path / "m.yalm", "yalm")


def test_kimi_k2_is_deepseek_v3_and_keeps_its_name(tmp_path):
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    source = with_config("deepseek-v3", tmp_path / "source", model_type="kimi_k2", auto_map=code)
    (source / "modeling_deepseek.py").write_text("")
    weightcast.export(source, tmp_path / "model.yalm", "yalm", dtype="fp32", verify=True)
    assert_computes(tmp_path / "model.yalm", tiny("deepseek-v3").logits())
    weightcast.export(source, tmp_path / "out", "hf", verify=True)
    assert config_of(tmp_path / "out").items() >= {"model_type": "kimi_k2", "auto_map": code}.items()


@pytest.mark.parametrize(
    ("windows", "stated", "written"),
    [("LLLGLLLG", "LLLG", "LLLG"), ("LLLGL", "LLLG", 4), ("LGL", 4, 2), ("LLL", 2, 4), ("LGG", 4, "LGG")],
)
def test_the_pattern_of_exaone_says_what_its_layer_types_do(windows, stated, written):
    kinds = [{"L": "sliding_attention", "G": "full_attention"}[letter] for letter in windows]
    saved = {"model_type": "exaone4", "sliding_window": 11, "layer_types": kinds, "sliding_window_pattern": stated}
    assert portable_config(saved)["sliding_window_pattern"] == written


def test_nemotron_s_layers_get_their_letters_and_their_count():
    written = portable_config({"model_type": "nemotron_h", "layers_block_type": ["mamba", "moe", "full_attention"]})
    assert (written["hybrid_override_pattern"], written["num_hidden_layers"]) == ("ME*", 3)


def test_the_yarn_of_gpt_oss_states_its_betas():
    scaling = {"rope_type": "yarn", "factor": 32.0, "beta_slow": 2.0}
    written = portable_config({"model_type": "gpt_oss", "rope_parameters": scaling})["rope_scaling"]
    assert (written["beta_fast"], written["beta_slow"]) == (32.0, 2.0)

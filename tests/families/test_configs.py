from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

import weightcast
from support.folders import assert_computes
from support.models import IDS, LLAMA, families_of_transformers, reference_logits, tiny
from weightcast.canonical.parts.rope import LongRopeScaling
from weightcast.common.fields import Fields
from weightcast.families import family_for
from weightcast.families.base.lookup import built_in_families


def read(**values):
    fields = Fields(values, "config.json")
    return family_for(fields).read_config(fields)


def attention(**values):
    return read(**values).layers[0].attention


NEEDED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
}
"""What transformers' defaults lack to make a model that runs."""


def least(family):
    return {"model_type": family.model_type, **NEEDED.get(family.model_type, {})}


@pytest.mark.parametrize("family", families_of_transformers(), ids=lambda family: family.model_type)
def test_defaults_are_those_of_transformers(family):
    stated = AutoConfig.for_model(**least(family)).to_dict()
    assert read(**least(family)) == read(**stated)


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("LLaMAForCausalLM", "llama"),
        ("MistralModel", "mistral"),
        ("Qwen3MoeForCausalLM", "qwen3_moe"),
        ("GPT2LMHeadModel", "gpt2"),
        ("Gemma3TextModel", "gemma3_text"),
        ("MixFormerSequentialForCausalLM", "phi"),
    ],
)
def test_the_class_names_the_family_if_nothing_else_does(name, model_type):
    assert family_for(Fields({"architectures": [name]}, "config.json")).model_type == model_type


def test_an_unknown_family_is_refused_whatever_class_it_claims():
    with pytest.raises(weightcast.UnsupportedError, match=r"'minicpm'.*Known: llama, mistral.*openai-gpt"):
        read(model_type="minicpm", architectures=["LlamaForCausalLM"])


def test_a_missing_key_and_null_differ():
    assert attention(model_type="mistral").window == 4096
    assert attention(model_type="mistral", sliding_window=None).window is None
    assert attention(model_type="mistral").kv_heads == 8
    assert attention(model_type="mistral", num_key_value_heads=None).kv_heads == 32


def test_a_window_counts_only_if_it_is_switched_on_and_shorter_than_the_context():
    assert attention(model_type="qwen2", sliding_window=64, max_window_layers=0).window is None
    assert attention(model_type="qwen2", sliding_window=64, max_window_layers=0, use_sliding_window=True).window == 64
    assert attention(model_type="phi3", sliding_window=262144, max_position_embeddings=131072).window is None


def test_gemma_3_has_five_local_layers_to_each_global_one():
    layers = [layer.attention for layer in read(model_type="gemma3_text", sliding_window=512).layers]
    assert [(each.window, each.rope.theta) for each in layers[4:7]] == [(512, 1e4), (None, 1e6), (512, 1e4)]


@pytest.mark.parametrize("values", [{"rope_theta": 500000}, {"rope_parameters": {"rope_theta": 500000}}])
def test_the_rope_base_is_found_in_either_spelling(values):
    assert attention(model_type="llama", **values).rope.theta == 5e5


def test_the_head_size_wins_for_the_rotary_width_too():
    assert attention(model_type="llama", hidden_size=64, num_attention_heads=8, head_dim=16).rope.dims == 16


@pytest.mark.parametrize("kind", ["su", "yarn", "longrope"])
def test_phi_3_has_three_names_for_longrope(kind):
    scaling = {"type": kind, "short_factor": [1] * 48, "long_factor": [4] * 48}
    found = attention(model_type="phi3", rope_scaling=scaling, max_position_embeddings=131072).rope.scaling
    assert found == LongRopeScaling((1.0,) * 48, (4.0,) * 48, 4096, pytest.approx((17 / 12) ** 0.5))


@pytest.mark.parametrize(
    ("values", "activation"),
    [
        ({"model_type": "gemma", "hidden_act": "gelu"}, "gelu-tanh"),
        ({"model_type": "gemma2", "hidden_act": "silu"}, "gelu-tanh"),
        ({"model_type": "openai-gpt", "afn": "gelu"}, "gelu-tanh"),
        ({"model_type": "gpt2", "activation_function": "gelu"}, "gelu-erf"),
    ],
)
def test_what_gelu_means_depends_on_the_family(values, activation):
    assert read(**values).layers[0].mlp.activation == activation


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"scale_emb": 12}, "scale_emb"),
        ({"clip_qkv": 8}, "clip_qkv"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": -1}}, "beta_fast"),
        ({"rope_theta": 1e6, "rope_parameters": {"rope_theta": 5e5}}, "transformers 4 would take the one"),
        ({"rope_theta": None}, "rope_theta"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"hidden_size": 1.5}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "5 kv heads"),
        ({"model_type": "phi", "qk_layernorm": True}, "qk_layernorm"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "opt", "layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ({"model_type": "opt", "do_layer_norm_before": None}, "do_layer_norm_before"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "each of the 26 layers"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(values, named):
    with pytest.raises(weightcast.InputError, match=named):
        read(**{"model_type": "llama"} | values)


@pytest.mark.parametrize("family", built_in_families(), ids=lambda family: family.model_type)
def test_no_value_of_any_key_gets_past_our_own_errors(family):
    short = dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers"), 4)
    sound = family.write_config(read(**short | least(family)))
    for key in sound:
        for value in (None, 0, -1, 1e300, 2**52, "", "x", [], [[]], {"a": {}}, True):
            try:
                family.write_config(read(**sound | {key: value}))
            except weightcast.InputError as error:
                assert str(error)


def test_another_package_adds_the_family_that_the_manual_declares(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/internals/adding-a-family.md").read_text(encoding="utf-8")
    (tmp_path / "arcee_family.py").write_text(page.split("```python\n")[1].split("```")[0])
    (info := tmp_path / "arcee_family-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: arcee-family\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[weightcast.families]\narcee = arcee_family:ARCEE\n")
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model("arcee", **LLAMA)).eval()
    module.load_state_dict({name: t for name, t in tiny().module.state_dict().items() if "gate_proj" not in name})
    module.save_pretrained(tmp_path / "source")
    with pytest.raises(weightcast.UnsupportedError, match="'arcee'"):
        weightcast.load(tmp_path / "source").as_decoder()

    monkeypatch.syspath_prepend(tmp_path)
    assert read(model_type="arcee") == read(**AutoConfig.for_model("arcee").to_dict())
    model = assert_computes(tmp_path / "source", reference_logits(module, IDS))
    weightcast.export(replace(model, family=None), tmp_path / "out", "hf")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(again) is type(module)
    assert_computes(model, reference_logits(again, IDS))

"""What a GGUF file declares is applied or refused, however plain its tensors look. Ollama's spellings are among it."""

import json
import shlex

import gguf
import numpy as np
import pytest
from transformers import AutoTokenizer

import weightcast
from oracles import llama_cpp
from support.cli import run
from support.gguf_cases import for_llama_cpp
from support.gguf_files import rewritten, value_of
from support.models import IDS, tiny
from weightcast.canonical.parts.rope import LinearScaling, Rope, YarnScaling
from weightcast.engines.forward import NumpySession

VECTOR = np.ones(8, "f4")


@pytest.fixture
def changed(tmp_path):
    """A case's export, with other keys and tensors."""

    def change(case, keys=(), tensors=(), **changes):
        ours = weightcast.export(for_llama_cpp(case, **changes).path, tmp_path / "ours.gguf", "gguf").output
        keys, tensors = (each(gguf.GGUFReader(ours)) if callable(each) else each for each in (keys, tensors))
        return rewritten(ours, tmp_path / "model.gguf", keys, tensors)

    return change


def assert_logits(file, truth):
    logits = NumpySession(weightcast.load(file)).feed(IDS, all_logits=True)
    assert np.abs(logits - truth).max() < 1e-4 * np.abs(truth).max()


@pytest.mark.parametrize(("sections", "is_another_model"), [([2, 2, 2, 0], True), ([0, 0, 0, 0], False)])
def test_rope_sections_make_glm4_pair_halves(sections, is_another_model, changed):
    file = changed("glm4", {"glm4.rope.dimension_sections": sections})
    assert_logits(file, llama_cpp.logits(file, IDS))
    assert run("verify", file, "--source", for_llama_cpp("glm4").path).code == (3 if is_another_model else 0)


def test_rope_sections_change_nothing_in_glm4moe(changed):
    file = changed("glm4-moe", {"glm4moe.rope.dimension_sections": [2, 2, 2, 0]})
    assert_logits(file, llama_cpp.logits(file, IDS))


@pytest.mark.parametrize(
    ("case", "key", "value", "named"),
    [
        ("gemma2", "gemma2.rope.freq_base_swa", 77.0, "gemma2.rope.freq_base_swa"),
        ("deepseek-v3", "deepseek2.attention.temperature_scale", 0.1, "deepseek2.attention.temperature_scale"),
        ("qwen3-moe", "qwen3moe.norm_top_k_prob", False, "qwen3moe.norm_top_k_prob"),
        ("llama", "llama.rope.twist it", 3, "llama.rope.twist it"),
    ],
)
def test_a_key_that_may_be_in_force_is_refused_until_it_is_removed(case, key, value, named, changed, tmp_path):
    file = changed(case, {key: value})
    refusal = run("export", "hf", file, tmp_path / "hf")
    assert refusal.code == 2 and named in refusal.err
    way_out = shlex.split(refusal.err[refusal.err.index("--set") :].strip().removesuffix("."))
    assert run("export", "hf", file, tmp_path / "hf", *way_out, "--verify").code == 0


def test_a_reranker_of_another_architecture_than_qwen_3_is_refused(changed):
    with pytest.raises(weightcast.UnsupportedError, match="is a reranker"):
        weightcast.load(changed("llama", {"llama.pooling_type": 4}, {"cls.output.weight": np.ones((2, 8), "f4")}))


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("granite4", {"granite.ssm.conv_kernel": 4, "granite.ssm.state_size": 8, "granite.ssm.inner_size": 64}),
        ("qwen3", {"qwen3.pooling_type": 0, "qwen3.rope.freq_base_swa": 5.0, "qwen3.vision.block_count": 2}),
    ],
)
def test_a_key_without_effect_is_passed_by_in_silence(case, keys, changed):
    file = changed(case, keys)
    assert weightcast.load(file).warnings == ()
    assert_logits(file, llama_cpp.logits(file, IDS))


def test_any_other_key_is_named(changed):
    [warning] = weightcast.load(changed("llama", {"llama.mood": 3})).warnings
    assert warning.code == "gguf-keys-unread" and "llama.mood" in warning


def test_yarn_s_recorded_settings_come_back(changed):
    keys = {"llama.rope.scaling.yarn_beta_fast": 8.0, "llama.rope.scaling.yarn_truncate": False}
    scaling = weightcast.load(changed("llama-yarn", keys)).config.first(YarnScaling)
    assert (scaling.beta_fast, scaling.truncate) == (8, False)


@pytest.mark.parametrize(
    ("case", "changes", "keys"),
    [
        ("gpt-neox", {}, {}),
        ("gpt-oss", {}, {}),
        ("deepseek-v3", {"n_routed_experts": 16}, {"deepseek2.expert_group_count": None}),
    ],
)
def test_what_a_file_cannot_say_is_restored_as_its_warning_advises(case, changes, keys, changed, tmp_path):
    file = changed(case, keys, **changes)
    [warning] = [line for line in run("export", "hf", file, tmp_path / "a").err.splitlines() if "-unknown]" in line]
    advice = shlex.split(warning[warning.index("--set") : warning.rindex(". [")])
    result = run("export", "hf", file, tmp_path / "b", *advice, "--verify")
    assert result.code == 0 and "-unknown]" not in result.err
    assert weightcast.load(tmp_path / "a").config != weightcast.load(tmp_path / "b").config


def test_suppressed_tokens_come_back(changed, tmp_path):
    weightcast.export(changed("llama", {"tokenizer.ggml.suppress_tokens": [5, 9]}), tmp_path / "hf", "hf")
    assert json.loads((tmp_path / "hf" / "generation_config.json").read_text())["suppress_tokens"] == [5, 9]


@pytest.mark.parametrize(
    ("keys", "target", "name"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "hf", "out"),
        ({"tokenizer.ggml.pre": None}, "trtllm", "out"),
        ({"tokenizer.ggml.model": "rwkv"}, "onnx", "out"),
        ({"tokenizer.ggml.pre": "novel"}, "opennmt", "out.pt"),
    ],
)
def test_an_unknown_tokenizer_is_refused_until_another_is_given(keys, target, name, changed, tmp_path):
    file, out = changed("llama", keys), tmp_path / name
    refusal = run("export", target, file, out)
    assert refusal.code == 2 and "does not know. Give the model's own with --tokenizer" in refusal.err
    assert not out.exists() and run("inspect", file).code == 0
    assert run("export", target, file, out, "--tokenizer", tiny().path).code == 0


@pytest.mark.parametrize("name", ["deepseek-llm", "deepseek-coder", "kormo", "minimax-m2", "solar-open", "joyai-llm"])
def test_a_pattern_s_name_gives_llama_cpp_s_ids(name, changed, tmp_path):
    file, text = changed("llama", {"tokenizer.ggml.pre": name}), "The cat's 1234 dogs, ÀÉ 中文!\n\n  x  "
    weightcast.export(file, tmp_path / "hf", "hf")
    assert AutoTokenizer.from_pretrained(tmp_path / "hf")(text).input_ids == llama_cpp.tokenize(file, text)


def test_a_layer_that_drafts_tokens_is_left_out_without_false_advice(changed, tmp_path):
    def keys(file):
        return {
            "qwen35.block_count": file.fields["qwen35.block_count"].contents() + 1,
            "qwen35.nextn_predict_layers": 1,
        }

    layers = len(weightcast.load(for_llama_cpp("qwen3.5").path).config.layers)
    file = changed("qwen3.5", keys, {f"blk.{layers}.nextn.enorm.weight": VECTOR})
    [warning] = weightcast.export(file, tmp_path / "hf", "hf", modalities="all", verify=True).warnings
    assert "draft tokens are left out" in warning and "modalities" not in warning


@pytest.mark.parametrize(("case", "name"), [("qwen3.5", "qwen35"), ("qwen3.5-moe", "qwen35moe")])
@pytest.mark.parametrize("counts_drafts", [False, True])
def test_ollama_s_qwen_3_5_gives_its_text_model(case, name, counts_drafts, changed):
    def keys(file):
        attends = [
            tensor.name.endswith("attn_k.weight")
            for tensor in file.tensors
            if "attn_k.w" in tensor.name or "ssm_dt" in tensor.name
        ]
        kv_heads = file.fields[f"{name}.attention.head_count_kv"].contents()
        own = {
            "attention.head_count_kv": [kv_heads * each for each in attends],
            "full_attention_interval": None,
            "nextn_predict_layers": 1 if counts_drafts else None,
            **{key: [2, 1, 1] for key in ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")},
            **dict.fromkeys(("rope.mrope_interleaved", "ssm.v_head_reordered"), True),
            **dict.fromkeys(("vision.block_count", "image_token_id", "vision_start_token_id"), 2),
        }
        return {f"{name}.{key}": value for key, value in own.items()}

    def tensors(file):
        biases = {tensor.name: tensor.data for tensor in file.tensors if tensor.name.endswith("ssm_dt.bias")}
        bare = {name.removesuffix(".bias"): data for name, data in biases.items()}
        return dict.fromkeys(biases) | bare | dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), VECTOR)

    file = changed(case, keys, tensors)
    assert [warning.code for warning in weightcast.load(file).warnings] == ["text-model-only"] * 2
    assert_logits(file, for_llama_cpp(case).logits())


def test_ollama_s_gemma_3_gets_what_ollama_knows_of_it(changed):
    def keys(file):
        return {
            **dict.fromkeys(("gemma3.rope.freq_base", "gemma3.rope.freq_base_swa")),
            "gemma3.attention.layer_norm_rms_epsilon": None,
            "gemma3.rope.global.freq_base": 9000.0,
            "gemma3.rope.local.freq_base": 70.0,
            "gemma3.context_length": 131072,
            "gemma3.mm.tokens_per_image": 256,
            "tokenizer.ggml.tokens": [*file.fields["tokenizer.ggml.tokens"].contents(), "<image_soft_token>"],
        }

    file = changed("gemma3", keys, {"v.post_layernorm.weight": VECTOR, "mm.mm_soft_emb_norm.weight": VECTOR})
    model = weightcast.load(file)
    assert {(rope.theta, rope.scaling) for rope in model.config.find_all(Rope)} == {
        (9000, LinearScaling(8)),
        (70, None),
    }
    assert model.tokenizer.encode("the cat") == weightcast.load(for_llama_cpp("gemma3").path).tokenizer.encode(
        "the cat"
    )


def test_ollama_s_ministral_3_gives_the_logits_of_transformers(changed, tmp_path):
    def keys(file):
        spellings = {
            "attention.temperature_scale": "rope.scaling_beta",
            "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
            "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
        }
        theirs = {
            f"mistral3.{new}": value_of(tmp_path / "ours.gguf", f"mistral3.{old}") for old, new in spellings.items()
        }
        return theirs | {f"mistral3.{old}": None for old in spellings}

    assert_logits(changed("ministral3", keys), for_llama_cpp("ministral3").logits())

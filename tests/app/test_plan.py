import json
import shlex

import pytest
from safetensors.torch import load_file

import weightcast
from support.cli import run
from support.models import tiny
from support.pytorch_backend import servable
from weightcast.engines.native import NativeSession

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 7}
LATENT_BLOCKS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 7}
LATENT_BLOCKS |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"), 128)
LATENT_BLOCKS |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 64)
TOKENS = {"context": 100, "batch": 3}


def weight_bytes(folder):
    return [sum(each.nbytes for each in load_file(file).values()) for file in folder.glob("*.safetensors")]


@pytest.mark.parametrize(("case", "gpus"), [("llama", "2xH100"), ("mixtral", "2xB200")])
def test_the_printed_exports_have_the_promised_sizes(case, gpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    deployments = weightcast.plan(tiny(case, dtype="bfloat16", **WIDE).path, gpus, **TOKENS).deployments
    assert {(each.route, each.tp) for each in deployments} == {(r, tp) for r in ("engine", "pytorch") for tp in (1, 2)}
    assert len({each.scheme for each in deployments}) >= 4
    for each in {each.commands[0]: each for each in deployments}.values():
        words = shlex.split(each.commands[0])[1:]
        result = run(*words, "--force", "--calibrate-tokens", 64)
        assert result.code == 0, result.err
        assert each.file_bytes == (max if each.route == "engine" else sum)(weight_bytes(tmp_path / words[3]))
        if each.route == "engine":
            built = run(*shlex.split(each.commands[1])[1:], "--dry-run", "--json").json
            assert built["usage"] == [each.commands[2]]


@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_folder_with_a_dense_layer_before_its_experts_has_the_promised_size(is_quantised, tmp_path):
    source = tiny("deepseek-v3", dtype="bfloat16", **LATENT_BLOCKS).path
    if is_quantised:
        source = weightcast.export(source, tmp_path / "source", "hf", quant="fp8-block").output
    deployments = weightcast.plan(source, "H100", **TOKENS).deployments
    folders = [each for each in deployments if each.route == "pytorch" and "--calibrate" not in each.commands[0]]
    assert {each.scheme for each in folders} >= {"16 bits", "fp8-block"}
    for each in folders:
        _, *flags = shlex.split(each.commands[0])[4:]
        assert run("export", "hf", source, tmp_path / "out", *flags, "--force").code == 0
        assert each.file_bytes == sum(weight_bytes(tmp_path / "out"))


def only(plan, route="pytorch", tp=1):
    return next(each for each in plan.deployments if (each.route, each.tp, each.scheme) == (route, tp, "16 bits"))


@pytest.mark.parametrize(
    ("case", "per_token", "per_sequence"),
    [
        ("llama", 3 * 2 * 2 * 16 * 2, 100 * 384),
        ("mistral-window", 384, 11 * 384),
        ("gemma3", 3 * 192, (11 + 100 + 11) * 192),
        ("deepseek-v3", 3 * (40 + 10) * 2, 100 * 300),
        ("nemotron-h", 192, 100 * 192 + 2 * 4 * (120 * 7 + 3 * 148)),
    ],
)
def test_windows_latents_and_states_are_counted_as_they_are(case, per_token, per_sequence):
    found = only(weightcast.plan(tiny(case).path, "H100", **TOKENS))
    assert (found.cache_bytes_per_token, found.cache_bytes_per_sequence) == (per_token, per_sequence)


@pytest.mark.parametrize("case", ["llama", "deepseek-v3", "nemotron-h", "qwen3-next"])
def test_cache_sizes_agree_with_what_the_engine_allocates(case, tmp_path):
    """The engine keeps keys and values in 32 bits where a GPU has 16. States are in 32 bits on both."""
    weightcast.export(servable(case).path, tmp_path / "model.yalm", "yalm")
    session = NativeSession(tmp_path / "model.yalm", threads=1)
    session.feed([5] * 128)
    planned = only(weightcast.plan(servable(case).path, "H100", context=128))
    assert session.cache_bytes == planned.cache_bytes_per_sequence + 128 * planned.cache_bytes_per_token


def test_the_most_faithful_that_fits_is_recommended():
    source = tiny(dtype="bfloat16", **WIDE).path
    roomy = weightcast.plan(source, "H100", **TOKENS)
    best = roomy.recommended
    assert (best.route, best.scheme) == ("pytorch", "16 bits")
    needed = best.weight_bytes + best.overhead_bytes + 3 * best.cache_bytes_per_sequence / 0.9 + 2
    assert weightcast.plan(source, f"{needed / 1e9 + 1e-9:.9f}GB-hopper", **TOKENS).recommended.scheme == "16 bits"
    assert weightcast.plan(source, f"{needed / 1e9 - 1e-6:.9f}GB-hopper", **TOKENS).recommended.scheme.startswith("fp8")
    assert "fp8" not in json.dumps(weightcast.plan(source, "A100", **TOKENS).to_dict())


def test_if_nothing_fits_the_least_that_would_is_named_and_does():
    source = tiny(dtype="bfloat16", **WIDE).path
    found = weightcast.plan(source, "1.55GB-ada", context=128, batch=30)
    assert found.recommended is None
    more = found.advice[-1].partition(" would do")[0]
    assert weightcast.plan(source, more, context=128, batch=30).recommended
    assert "each would need 2 GB" in " ".join(found.advice)


def test_a_missing_route_has_its_reason():
    assert "does not list GPT2LMHeadModel" in run("plan", tiny("gpt2").path, "--gpus", "L4").out
    assert "needs an Ampere GPU" in run("plan", tiny().path, "--gpus", "2 x nvidia t4").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["2xL4OS"], "Did you mean L4"), (["0xH100"], "from 1 to"), (["H100", "--context", 999], "the model's 128")],
)
def test_bad_input_gets_one_message(flags, message):
    result = run("plan", tiny().path, "--gpus", *flags)
    assert result.code == 2 and message in result.err

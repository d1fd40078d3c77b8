"""The commands that follow an export lead to the source's model, or the export is refused."""

import shlex

import pytest
import yaml

import weightcast
from support.adapters import adapted
from support.cli import run
from support.folders import copied
from support.models import tiny


@pytest.mark.parametrize("case", ["mistral-window", "gemma2", "gemma3"])
def test_a_window_reaches_the_server(case, tmp_path):
    build, serve = weightcast.export(tiny(case).path, tmp_path / "my ckpt", "trtllm").usage
    program, *words = shlex.split(build)
    assert program == "weightcast" and run(*words, "--dry-run", "--json").json["usage"] == [serve]
    assert shlex.split(serve)[-2:] == ["--extra_llm_api_options", f"{tmp_path}/my ckpt-engine/serve.yaml"]


def test_an_unmerged_adapter_is_served_with_its_bases_window(tmp_path):
    adapted("mistral-window").save_pretrained(tmp_path / "adapter")
    report = weightcast.export(tiny("mistral-window").path, tmp_path / "out", "trtllm-lora", lora=tmp_path / "adapter")
    with open(shlex.split(report.usage[-1])[-1]) as file:
        options = yaml.safe_load(file)
    assert options["kv_cache_config"] == {"max_attention_window": [11]} and options["lora_config"]["max_lora_rank"] == 5


def test_no_engine_is_offered_for_an_adapter_of_phi3(tmp_path):
    adapted("phi3", target_modules=["qkv_proj"]).save_pretrained(tmp_path / "adapter")
    (line,) = weightcast.export(tiny("phi3").path, tmp_path / "out", "trtllm-lora", lora=tmp_path / "adapter").usage
    assert line.startswith("trtllm-serve")


@pytest.mark.parametrize(
    ("case", "flags"), [("deepseek-v2", []), ("deepseek-v2-lite", ["--quant", "int8-wo"]), ("deepseek-v3", ["--tp", 2])]
)
def test_latent_attention_is_refused_for_export_hf(case, flags, tmp_path):
    refusal = run("export", "trtllm", tiny(case).path, tmp_path / "out", *flags)
    assert refusal.code == 2 and "`weightcast export hf`" in refusal.err and not any(tmp_path.iterdir())
    assert run("export", "hf", tiny(case).path, tmp_path / "out").code == 0


def test_a_tokenizer_that_weightcast_cannot_read_reaches_the_engine(tmp_path, monkeypatch):
    source = copied(tmp_path, "gpt2")
    (source / "tokenizer.json").unlink()
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\nfox\n")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    weightcast.export(source, tmp_path / "ckpt", "trtllm")
    builds = []
    monkeypatch.setattr("weightcast.cli.build._announce", builds.append)
    assert "--tokenizer engine " in run("build", tmp_path / "ckpt", "engine", "--dry-run", "--json").json["usage"][0]
    assert {"vocab.txt", "tokenizer_config.json"} <= builds[0].companions.keys()

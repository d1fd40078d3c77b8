"""--quant auto: a type for each matrix, within a size or a KL divergence."""

import json
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.cli import run
from support.gguf_cases import for_llama_cpp
from support.models import CORPUS, IDS
from support.quantized import calibration_file
from weightcast.tensors.compose import from_array
from weightcast.verification.distance import distance

WIDE = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 256}
HELD_OUT = [CORPUS.swapcase()[::-1] * 2]


@pytest.fixture
def source():
    calibration_file()  # It moves the cache.
    return for_llama_cpp("llama-tied", dtype="bfloat16", **WIDE, num_hidden_layers=2)


def types_in(file):
    return {each.name: each.tensor_type.name.lower() for each in gguf.GGUFReader(file).tensors}


def test_it_fills_the_size_and_records_the_choice(source, tmp_path):
    named = weightcast.export(source.path, tmp_path / "named.gguf", "gguf", quant="q4_k_m")
    out, settings = tmp_path / "auto.gguf", {"quant": "auto", "max_size": named.size, "calibrate": calibration_file()}
    report = weightcast.export(source.path, out, "gguf", verify=True, **settings)
    assert 0.98 * named.size < out.stat().st_size <= named.size
    assert report.choice == {name: kind for name, kind in types_in(out).items() if kind != "f32"}
    assert json.loads((tmp_path / "auto.gguf.weightcast.json").read_text())["choice"] == report.choice
    assert len(set(report.choice.values())) > 1 and any(
        "--quant" not in each and "chose" in each for each in report.notes
    )
    assert distance(llama_cpp.logits(out, IDS), source.logits()).kl_divergence < 0.1
    assert weightcast.verify(out).ok
    again = weightcast.export(source.path, out, "gguf", skip_unchanged=True, **settings)
    assert (again.status, again.choice) == ("skipped", report.choice)


def test_at_the_size_of_q4_k_m_few_weights_get_a_type_that_decodes_slowly(source, tmp_path, monkeypatch):
    named = weightcast.export(source.path, tmp_path / "named.gguf", "gguf", quant="q4_k_m")

    def slow_share(name):
        weightcast.export(source.path, tmp_path / name, "gguf", quant="auto", max_size=named.size)
        tensors = gguf.GGUFReader(tmp_path / name).tensors
        slow = [each for each in tensors if each.tensor_type.name in ("IQ4_XS", "Q5_K")]
        return sum(each.n_elements for each in slow) / sum(each.n_elements for each in tensors)

    share = slow_share("auto.gguf")
    monkeypatch.setattr("weightcast.quantization.budget._SLOW_PENALTY", 1)
    assert share < 0.25 < slow_share("blind.gguf")


def test_bits_go_to_the_matrices_that_matter(source, tmp_path):
    """One layer's MLP is made to add next to nothing, which no statistic of its gate and up projections shows."""
    model, muted = weightcast.load(source.path), "layers.1.mlp.down.weight"
    model = replace(
        model, tensors={**model.tensors, muted: from_array(model[muted].numpy("f4") / 100)}, checkpoint=None
    )
    choice = weightcast.export(model, tmp_path / "auto.gguf", "gguf", quant="auto", max_size="480kB").choice
    assert choice["blk.1.ffn_up.weight"] == choice["blk.1.ffn_gate.weight"] == "q2_k"
    assert choice["blk.0.ffn_up.weight"] in ("iq4_xs", "q4_k", "q5_k", "q6_k")


@pytest.mark.parametrize("case", ["mixtral", "deepseek-v3", "gemma4", "qwen3.5"])
def test_other_kinds_of_model(case, tmp_path):
    path = for_llama_cpp(case, dtype="bfloat16").path
    size = weightcast.export(path, tmp_path / "named.gguf", "gguf", quant="q5_0", dry_run=True).size
    report = weightcast.export(path, tmp_path / "auto.gguf", "gguf", quant="auto", max_size=size, verify=True)
    assert report.size <= size and np.isfinite(llama_cpp.logits(report.output, IDS)).all()


def test_a_size_that_cannot_be_met_is_refused_with_the_least_that_can(source, tmp_path):
    command = ["export", "gguf", source.path, tmp_path / "auto.gguf", "--quant", "auto", "--max-shard-size", "100kB"]
    refusal = run(*command, "--max-size", "1kB")
    least = int(re.search(r"Use --max-size (\d+)", refusal.err)[1])
    assert refusal.code == run(*command, "--max-size", least - 1).code == 2
    assert run(*command, "--max-size", least).code == 0
    assert sum(file.stat().st_size for file in tmp_path.glob("*.gguf")) == least


def test_max_kl_finds_a_file_that_meets_it_and_no_much_smaller_one_does(source, tmp_path):
    settings = {"quant": "auto", "verify_text": HELD_OUT}
    report = weightcast.export(source.path, tmp_path / "auto.gguf", "gguf", max_kl=0.02, **settings)
    smaller = weightcast.export(source.path, tmp_path / "less.gguf", "gguf", max_size=report.size * 9 // 10, **settings)
    assert report.figures["kl_divergence"] <= 0.02 < smaller.figures["kl_divergence"]
    with pytest.raises(weightcast.VerificationError, match="above max_kl"):
        weightcast.export(source.path, tmp_path / "no.gguf", "gguf", max_kl=0.02, max_size=smaller.size, **settings)


def test_max_kl_is_never_measured_on_the_calibration_text(source, tmp_path):
    command = ["export", "gguf", source.path, tmp_path / "auto.gguf", "--quant", "auto", "--max-kl", 5]
    command += ["--calibrate", calibration_file()]
    refusal = run(*command, "--verify-text", calibration_file())
    assert refusal.code == 2 and "leave --verify-text out" in refusal.err
    report = run(*command, "--json").json
    assert report["figures"]["tokens"] > 3000 and set(report["choice"].values()) == {"q2_k"}


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(["--quant", "auto"], "--max-size SIZE or --max-kl X"), (["--max-size", "1GB"], "--quant auto")],
)
def test_a_budget_and_auto_go_together(flags, advice, source, tmp_path):
    refusal = run("export", "gguf", source.path, tmp_path / "auto.gguf", *flags)
    assert refusal.code == 2 and advice in refusal.err

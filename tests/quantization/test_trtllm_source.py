"""Every scheme that is calibrated or kept, through the loaders and graphs of trtllm-build."""

import pytest

import weightcast
from oracles import quantizers, trtllm_source
from support.models import IDS, tiny
from support.pytorch_backend import Expected
from support.quantized import BLOCKS, options_for
from support.trtllm import builder_line, windows_of

pytestmark = trtllm_source.needs_source()
SIZES = BLOCKS | {"head_dim": 64, "num_key_value_heads": 2, "moe_intermediate_size": 256}
PHI3 = SIZES | {"hidden_size": 512}


def source_of(case):
    return tiny(case, dtype="bfloat16", **(PHI3 if case == "phi3" else SIZES) | {"num_hidden_layers": 3}).path


@pytest.mark.parametrize(
    ("case", "scheme", "options"),
    [
        ("llama-biases", "fp8-static", {"tp": 2, "pp": 2, "kv_cache": "fp8"}),
        ("llama", "fp8-static", {"quant_exclude": ["*.0.self_attn", "*down_proj"]}),
        ("llama", "int4-group", {"quant_exclude": "*.1.mlp"}),
        *((case, "fp8-static", {"tp": 2}) for case in ("qwen3", "phi3", "gemma3", "mixtral")),
        ("mixtral", "fp8-static", {"tp": 2, "moe_ep": 2}),
        *((case, "nvfp4", {"tp": 2}) for case in ("llama-biases", "qwen3", "phi3")),
        ("llama", "nvfp4", {"tp": 4, "kv_cache": "fp8"}),
    ],
    ids=str,
)
def test_the_engine_computes_the_stored_weights(case, scheme, options, tmp_path):
    out = tmp_path / "out"
    report = weightcast.export(source_of(case), out, "trtllm", **options_for(scheme), **options)
    engine = trtllm_source.build(builder_line(report), sm=100 if scheme == "nvfp4" else 90)
    logits = trtllm_source.logits(engine, IDS, windows_of(out))
    Expected(out, tmp_path / "floats").assert_met(logits, scheme, "kv_cache" in options)


@pytest.mark.parametrize("maker", [quantizers.gptq, quantizers.awq])
def test_the_builder_takes_kept_zero_points(maker, tmp_path):
    maker(tiny("llama-biases", dtype="float16", **SIZES).path, tmp_path / "source", group_size=64)
    report = weightcast.export(tmp_path / "source", tmp_path / "out", "trtllm", quant="keep", tp=2)
    assert trtllm_source.build(report.usage[0]).is_dir()

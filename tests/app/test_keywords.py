"""Messages name keywords in Python, and flags on the command line."""

import dataclasses
import inspect
import pickle

import pytest

import weightcast
from support.cli import run
from support.models import tiny
from weightcast.app import keywords, registry
from weightcast.exporters.base import flag_of


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use --quant none, or --dtype fp32.", 'Use quant="none", or dtype="fp32".'),
        ("Add --tp 2 --force to replace it.", "Add tp=2, force=True to replace it."),
        ("Leave --quant out.", "Leave quant= out."),
        ("Give one with --tokenizer PATH.", "Give one with tokenizer=PATH."),
        ("Add --allow planted --allow a-b.", 'Add allow=["planted", "a-b"].'),
        ("Add --set a.b=true --set c=gelu.", 'Add overrides={"a.b": True, "c": "gelu"}.'),
        ("--quant-exclude '*.experts' avoids that.", 'quant_exclude=["*.experts"] avoids that.'),
        ("Add --for vllm or --for llama.cpp.", 'Add engine="vllm" or engine="llama.cpp".'),
        ("Use `export hf --quant fp8`.", 'Use `target="hf", quant="fp8"`.'),
        ("Run `weightcast verify out --strict`.", "Run `weightcast verify out --strict`."),
        (
            "models--tp--x lacks --config-file and --max_seq_len.",
            "models--tp--x lacks --config-file and --max_seq_len.",
        ),
    ],
)
def test_flags_become_keywords(message, expected):
    assert keywords.with_keywords(message) == expected


def test_every_keyword_that_has_a_flag_is_known():
    functions = (
        weightcast.load,
        weightcast.export,
        weightcast.verify,
        weightcast.compare,
        weightcast.plan,
        weightcast.apply,
    )
    names = {name for function in functions for name in inspect.signature(function).parameters}
    for target in registry.TARGETS:
        for option in dataclasses.fields(registry.exporter(target).options):
            names.add(flag_of(option))
            assert {each for each in option.metadata["choices"] if each.isalpha()} <= set(keywords.WORDS)
    names -= {"a", "b", "out", "target", "recipe", "options", "overrides", "progress", "skip_unchanged"}
    known = {*keywords.SWITCHES, *keywords.REPEATABLE, *keywords.SINGLE} - {"set"}
    assert {name.replace("_", "-") for name in names} == known


def test_errors_warnings_and_reports_name_keywords(tmp_path):
    out = tmp_path / "out"
    report = weightcast.export(tiny().module, out, "hf", kv_cache="fp8", quant="fp8")
    said = dict(zip(report.warning_codes, report.warnings, strict=True))
    assert "calibrate=FILE" in said["kv-cache-not-calibrated"]
    with pytest.raises(weightcast.InputError, match="Add force=True to replace it"):
        weightcast.export(tiny().path, out, "hf")
    assert "Add --force to replace it" in run("export", "hf", tiny().path, out).err
    with pytest.raises(weightcast.VerificationError, match=r"strict=True: .* allow=\[") as caught:
        weightcast.verify(out, strict=True)
    assert "source=" in caught.value.report.steps["values"].summary
    (tmp_path / "my folder").mkdir()
    with pytest.raises(weightcast.InputError, match=r'tokenizer="[^"]*my folder" holds no'):
        weightcast.load(tiny().path, tokenizer=tmp_path / "my folder")


def test_the_functions_can_go_to_another_process():
    assert pickle.loads(pickle.dumps(weightcast.export)) is weightcast.export

"""Plug-ins that people copied from the manual keep working.

A file in examples/ changes only where users gain by the break, with the upgrade step in CHANGELOG.md.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import weightcast
from support.cli import run
from support.folders import assert_computes
from support.models import IDS, LAYERS, LLAMA, reference_logits, tiny

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

EXAMPLES = Path(__file__).with_name("examples")
FUSED_FAMILY = """
from fused_names import NAMES
from weightcast.families import Family, llama

FUSED = Family(
    model_type="fused", architecture="FusedForCausalLM", defaults=llama.DEFAULTS, rules=llama.DECODER, namings=[NAMES]
)
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The examples as one installed package, with a family around the example of tensor names."""
    site = shutil.copytree(EXAMPLES, tmp_path / "site")
    (site / "fused_family.py").write_text(FUSED_FAMILY)
    declared = tomllib.loads((site / "arcee_entry_point.toml").read_text())["project"]["entry-points"]
    declared["weightcast.families"]["fused"] = "fused_family:FUSED"
    lines = (site / "outside_entry_points.txt").read_text().splitlines()
    for group, entries in declared.items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (metadata := site / "outside-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(site)
    yield
    for module in site.glob("*.py"):
        sys.modules.pop(module.stem, None)


def test_an_outside_family_is_read_and_written_as_transformers_has_it(tmp_path):
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model("arcee", **LLAMA)).eval()
    module.load_state_dict({name: t for name, t in tiny().module.state_dict().items() if "gate_proj" not in name})
    module.save_pretrained(tmp_path / "source")
    assert_computes(tmp_path / "source", reference_logits(module, IDS))

    weightcast.export(tmp_path / "source", tmp_path / "out", "hf")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(again) is type(module)
    np.testing.assert_allclose(reference_logits(again, IDS), reference_logits(module, IDS), atol=2e-4)


def test_outside_names_rename_one_module_and_fuse_three(tmp_path):
    source = shutil.copytree(tiny().path, tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "fused", "architectures": ["FusedForCausalLM"]}
    (source / "config.json").write_text(json.dumps(config))
    tensors = load_file(source / "model.safetensors")
    for attention in (f"model.layers.{layer}.self_attn" for layer in range(LAYERS)):
        tensors[f"{attention}.dense.weight"] = tensors.pop(f"{attention}.o_proj.weight")
        rows = [tensors.pop(f"{attention}.{name}_proj.weight") for name in "qkv"]
        tensors[f"{attention}.qkv_proj.weight"] = np.concatenate(rows)
    save_file(tensors, source / "model.safetensors")
    assert_computes(source, tiny().logits())

    weightcast.export(source, tmp_path / "out", "hf")
    np.testing.assert_equal(load_file(tmp_path / "out" / "model.safetensors"), tensors)


def test_an_outside_reader_feeds_an_outside_exporter(tmp_path):
    (tmp_path / "model.pointer").write_text(str(tiny().path))
    result = run("export", "rows", tmp_path / "model.pointer", tmp_path / "a.rows", "--rows", 3, "--dtype", "fp16")
    assert result.code == 0, result.err
    embedding = load_file(tiny().path / "model.safetensors")["model.embed_tokens.weight"]
    assert (tmp_path / "a.rows").read_bytes() == b"ROWS" + embedding[:3].astype(np.float16).tobytes()
    assert json.loads((tmp_path / "a.rows.weightcast.json").read_text())["job"]["options"]["rows"] == 3


def test_an_outside_exporter_is_listed_and_refused_what_it_does_not_declare():
    assert "The first rows." in run("export", "--help").out
    verdict = run("inspect", tiny("qwen2").path, "--json").json["targets"]["rows"]
    assert verdict["verdict"] == "refused"
    assert "qkv-bias" in verdict["reasons"][0]

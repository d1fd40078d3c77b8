"""An outside package adds a reader and an exporter through entry points."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.cli import run
from support.models import tiny

PLUGIN = """
from dataclasses import dataclass, replace

import weightcast
from weightcast.common.fields import count
from weightcast.exporters.base import Exporter, Options, option
from weightcast.readers.base import Reader
from weightcast.runtime_formats.plan import OutputFile, Plan


@dataclass(frozen=True)
class RowOptions(Options):
    rows: int = option(1, "How many rows of the embedding.", kind=count)


def plan(model, options, name):
    rows = model["embed.weight"][: options.rows].astype(options.dtype_for(model))
    return Plan([OutputFile(name, [b"ROWS", rows])], usage=lambda path: [f"od {path}"])


def read(location, overrides):
    return replace(weightcast.load(location.read_bytes().decode(), overrides=overrides), layout="pointer")


EXPORTER = Exporter("rows", "The first rows.", RowOptions, frozenset(), lambda model, options: (), plan, ".rows")
READER = Reader("pointer", lambda location: location.name.endswith(".pointer"), read)
"""
ENTRY_POINTS = """
[weightcast.exporters]
rows = outside:EXPORTER
[weightcast.readers]
pointer = outside:READER
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (metadata := tmp_path / "outside-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "outside.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("outside", None)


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

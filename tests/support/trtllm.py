"""TensorRT-LLM exports, run by our executor or by TensorRT-LLM's own builder."""

import yaml

import weightcast
from oracles import trtllm, trtllm_source

from .sizes import IDS


def windows_of(folder):
    """Those that the server is told to use."""
    file = folder / "serve.yaml"
    return yaml.safe_load(file.read_text())["kv_cache_config"]["max_attention_window"] if file.exists() else []


def executed_logits(source, out, ids=IDS, **options):
    """Export to `out`, and run the files with our executor."""
    weightcast.export(source, out, "trtllm", **options)
    return trtllm.logits(out, ids, windows_of(out))


def built_logits(source, out, ids=IDS, **options):
    """Export to `out`, build with the command that the export prints, and run the graphs. Needs the source tree."""
    report = weightcast.export(source, out, "trtllm", **options)
    return trtllm_source.logits(trtllm_source.build(report.usage[0]), ids, windows_of(out))

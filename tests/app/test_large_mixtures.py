"""What a model of very many tensors needs: little memory for each, and headers that are held compressed."""

import json
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import weightcast
from support.sources import anywhere, files_of
from support.vocabularies import byte_level
from weightcast.jobs import pieces
from weightcast.runtime_formats import onnx as onnx_format
from weightcast.runtime_formats import plan

HIDDEN, EXPERTS = 8, 64


def mixture(folder, layers):
    shapes = {"model.embed_tokens": (16, HIDDEN), "lm_head": (16, HIDDEN), "model.norm": (HIDDEN,)}
    layer = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,))
    layer |= {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    layer |= {f"block_sparse_moe.experts.{e}.w{n}": (HIDDEN, HIDDEN) for e in range(EXPERTS) for n in (1, 2, 3)}
    layer["block_sparse_moe.gate"] = (EXPERTS, HIDDEN)
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    config = {"model_type": "mixtral", "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "vocab_size": 16}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32}
    config |= {"num_hidden_layers": layers, "num_local_experts": EXPERTS, "eos_token_id": 2}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def test_the_library_reads_shards_whose_headers_were_packed(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_MOST_PACKED", 5000)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4096)
    monkeypatch.setattr(pieces, "SPAN_UNIT", 4096)
    source = mixture(tmp_path / "source", layers=4)
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf", max_shard_size=40_000)
    text = (tmp_path / "out" / "model.safetensors.index.json").read_text()
    index = json.loads(text)
    assert text == json.dumps(index, indent=2) + "\n"
    assert index["metadata"] == {"total_size": sum(tensor.nbytes for tensor in source.values())}
    shards = {name: load_file(tmp_path / "out" / name) for name in set(index["weight_map"].values())}
    assert len(shards) == 3 and index["weight_map"].keys() == source.keys()
    assert all(np.array_equal(shards[file][name], source[name]) for name, file in index["weight_map"].items())


def test_a_graph_of_several_batches_is_what_protobuf_would_write(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_format._Encoder, "BATCH", 300)
    mixture(tmp_path / "source", layers=2)
    weightcast.export(tmp_path / "source", tmp_path / "out", "onnx", verify=True)
    data = (tmp_path / "out" / "model.onnx").read_bytes()
    graph = onnx.load_model_from_string(data)
    assert len(graph.graph.node) > 600 and graph.SerializeToString() == data


@pytest.mark.parametrize(("target", "options"), [("hf", {"max_shard_size": 50_000}), ("trtllm", {}), ("gguf", {})])
def test_a_loaded_and_planned_tensor_takes_under_a_kilobyte(target, options, tmp_path):
    def peak(layers):
        count = len(mixture(source := tmp_path / str(layers), layers))
        byte_level(size=260).save(str(source / "tokenizer.json"))
        tracemalloc.start()
        try:
            weightcast.export(source, tmp_path / "out", target, dry_run=True, **options)
            return count, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # This one imports.
    (few, small), (many, large) = peak(10), peak(50)
    assert (large - small) / (many - few) < 1024


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no tmpfs")
def test_an_export_into_memory_has_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4096)
    monkeypatch.setattr(pieces, "SPAN_UNIT", 4096)
    mixture(tmp_path / "source", layers=2)
    weightcast.export(tmp_path / "source", tmp_path / "out", "hf")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        weightcast.export(tmp_path / "source", Path(folder, "out"), "hf", threads=8)
        assert anywhere(files_of(Path(folder, "out"))) == anywhere(files_of(tmp_path / "out"))


@pytest.mark.parametrize("odd", [None, "wider", "further"])
def test_inspect_counts_every_expert_though_one_may_differ(odd, tmp_path):
    tensors = mixture(tmp_path / "source", layers=2)
    name = "model.layers.1.block_sparse_moe.experts.7.w1"
    if odd:
        tensors[f"{name}.{'weight' if odd == 'wider' else 'bias'}"] = np.ones((2 * HIDDEN, HIDDEN), np.float16)
    save_file(tensors, tmp_path / "source" / "model.safetensors")
    found = weightcast.inspect(tmp_path / "source", overrides={"model_type": "unknown"})
    assert found.parameters == sum(tensor.size for tensor in tensors.values())
    assert found.parts["experts"] == sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name)

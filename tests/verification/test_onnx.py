"""`verify` on ONNX folders: sound ones pass, and each kind of fault is found without the manifest's checksums."""

import json

import numpy as np
import onnx
import pytest

import weightcast
from support.models import tiny

LONG = {"max_position_embeddings": 512, "sliding_window": 300}


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("case", ["llama-yarn", "llama-dynamic", "phi3-longrope", "gemma3", "mixtral", "opt-350m"])
def test_sound_exports_pass(case, dtype, tmp_path):
    weightcast.export(tiny(case).path, tmp_path / "out", target="onnx", dtype=dtype)
    assert {step.status for step in weightcast.verify(tmp_path / "out").steps.values()} == {"passed"}


def in_graph(change):
    def damage(folder):
        model = onnx.load(folder / "model.onnx", load_external_data=False)
        change(model.graph)
        (folder / "model.onnx").write_bytes(model.SerializeToString())

    return damage


def named(items, name):
    return next(item for item in items if item.name == name)


def last_value_of(name):
    def damage(folder):
        entry = named(onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer, name)
        place = {pair.key: pair.value for pair in entry.external_data}
        with (folder / "model.onnx.data").open("r+b") as file:
            file.seek(int(place["offset"]) + int(place["length"]) - 4)
            file.write(np.float32(0.123).tobytes())

    return damage


def in_genai_config(**keys):
    def damage(folder):
        config = json.loads((folder / "genai_config.json").read_text())
        config["model"] |= keys
        (folder / "genai_config.json").write_text(json.dumps(config))

    return damage


def widen_window(graph):
    named(graph.initializer, "int64(300)").raw_data = np.int64(301).tobytes()


def change_epsilon(graph):
    named(graph.node, "final_norm").attribute[0].f = 1e-6


def swap_gate_and_up(graph):
    gate, up = (named(graph.node, f"layers.1.mlp.{part}").input for part in ("gate", "up"))
    gate[1], up[1] = up[1], gate[1]


@pytest.mark.parametrize(
    ("damage", "found"),
    [
        (last_value_of("layers.1.attn.v.weight"), r"layers\.1\.attn\.v\.weight.* is wrong"),
        (last_value_of("rope.0.sin"), r"rope\.0\.sin"),
        (in_graph(widen_window), "sees 301 tokens"),
        (in_graph(change_epsilon), "epsilon"),
        (in_graph(swap_gate_and_up), "does not compute its config"),
        (in_graph(lambda graph: graph.node.remove(named(graph.node, "layers.2.attn"))), "not laid out"),
        (in_genai_config(eos_token_id=[7]), "stops at"),
        (in_genai_config(context_length=4096), "context_length"),
        (lambda folder: (folder / "model.onnx").write_bytes(b"\xff" * 99), "damaged"),
        (lambda folder: (folder / "model.onnx.data").write_bytes(bytes(99)), "cut short"),
    ],
)
def test_faults_are_found(damage, found, tmp_path):
    source, out = tiny("mistral", **LONG).path, tmp_path / "out"
    weightcast.export(source, out, target="onnx")
    (out / "weightcast.json").unlink()
    damage(out)
    with pytest.raises(weightcast.VerificationError, match=found):
        weightcast.verify(out, source=source)

"""A tower, a draft layer, an embedder and `gguf-lora`, each against a plain `export gguf` of the 1.17B model."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from pathlib import Path

from .harness import WEIGHTCAST, Bench, size_of, summary, timed, warm
from .lora import adapter
from .models import copy_tokenizer, llama_shapes, write_safetensors

TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "image_size": 448, "patch_size": 14}
"""Nearly that of SmolVLM 2.2B."""
EXPERTS, EXPERT_WIDTH = 16, 1024


def run(bench: Bench) -> None:
    exports = {
        "gguf": ("gguf", bench.model),
        "gguf with a projector": ("gguf", bench.cached("with-tower", lambda path: with_tower(path, bench))),
        "gguf with a draft layer": ("gguf", bench.cached("with-draft", lambda path: with_draft(path, bench))),
        "gguf of an embedder": ("gguf", bench.cached("embedder", lambda path: embedder(path, bench))),
        "gguf-lora": ("gguf-lora", bench.model, "--lora", adapter(bench)),
    }
    runs, gigabytes = defaultdict(list), {}
    for _ in range(bench.runs):
        for name, (kind, source, *flags) in exports.items():
            bench.clear()
            warm(source)
            runs[name].append(timed([WEIGHTCAST, "export", kind, source, bench.output("gguf"), *flags]))
            gigabytes[name] = size_of(bench.out) / 1e9
    plain = summary(runs["gguf"]).seconds / gigabytes["gguf"]
    for name, size in gigabytes.items():
        run = summary(runs[name])
        figures = {"gigabytes": size, "seconds": run.seconds, "megabytes": run.megabytes}
        if name != "gguf-lora":  # Its time is that of starting.
            figures["times_plain_by_byte"] = run.seconds / size / plain
        bench.report(name, **figures)


def with_tower(path: Path, bench: Bench) -> None:
    """An Idefics 3 with half of the model's layers."""
    text, tower = (
        bench.config | {"num_hidden_layers": bench.layers(11)},
        TOWER | {"num_hidden_layers": bench.layers(27)},
    )
    config = {"model_type": "idefics3", "architectures": ["Idefics3ForConditionalGeneration"], "scale_factor": 2}
    (path / "config.json").write_text(json.dumps(config | {"text_config": text, "vision_config": tower}))
    size, width = tower["hidden_size"], tower["intermediate_size"]
    layer = {f"self_attn.{name}_proj": (size, size) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (size,), "layer_norm2": (size,), "mlp.fc1": (width, size), "mlp.fc2": (size, width)}
    modules: dict[str, tuple[int, ...]] = {"embeddings.patch_embedding": (size, 3, 14, 14), "post_layernorm": (size,)}
    for index in range(tower["num_hidden_layers"]):
        modules |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {name.replace("model.", "model.text_model."): shape for name, shape in llama_shapes(text).items()}
    for name, shape in modules.items():
        shapes |= {f"model.vision_model.{name}.weight": shape, f"model.vision_model.{name}.bias": shape[:1]}
    shapes["model.vision_model.embeddings.position_embedding.weight"] = (1024, size)
    shapes["model.connector.modality_projection.proj.weight"] = (text["hidden_size"], 4 * size)
    write_safetensors(path / "model.safetensors", shapes)
    copy_tokenizer(path)


def with_draft(path: Path, bench: Bench) -> None:
    """A GLM-4.5 of the model's very layers, one more with experts, and a draft layer like that."""
    dense, size = bench.config["num_hidden_layers"], bench.config["hidden_size"]
    config = bench.config | {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "head_dim": 64}
    config |= {"num_hidden_layers": dense + 1, "first_k_dense_replace": dense, "num_nextn_predict_layers": 1}
    config |= {"n_routed_experts": EXPERTS, "moe_intermediate_size": EXPERT_WIDTH}
    (path / "config.json").write_text(json.dumps(config))
    first = {name: shape for name, shape in llama_shapes(config).items() if name.startswith("model.layers.0.")}
    layer = {name.removeprefix("model.layers.0."): shape for name, shape in first.items() if ".mlp." not in name}
    layer |= {"mlp.gate.weight": (EXPERTS, size), "mlp.gate.e_score_correction_bias": (EXPERTS,)}
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(EXPERTS))):
        layer |= {f"mlp.{expert}.{name}_proj.weight": (EXPERT_WIDTH, size) for name in ("gate", "up")}
        layer[f"mlp.{expert}.down_proj.weight"] = (size, EXPERT_WIDTH)
    draft = layer | {f"{name}.weight": (size,) for name in ("enorm", "hnorm", "shared_head.norm")}
    draft["eh_proj.weight"] = (size, 2 * size)
    more = {f"model.layers.{dense}.{name}": shape for name, shape in layer.items()}
    more |= {f"model.layers.{dense + 1}.{name}": shape for name, shape in draft.items()}
    os.link(bench.model / "model.safetensors", path / "dense.safetensors")
    write_safetensors(path / "more.safetensors", more)
    files = dict.fromkeys(llama_shapes(bench.config), "dense.safetensors") | dict.fromkeys(more, "more.safetensors")
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    copy_tokenizer(path)


def embedder(path: Path, bench: Bench) -> None:
    """The model's very files, with sentence-transformers' pooling of the last token."""
    for file in bench.model.iterdir():
        os.link(file, path / file.name)
    stages = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": folder} for kind, folder in stages.items()]
    (path / "modules.json").write_text(json.dumps(modules))
    (path / "1_Pooling").mkdir()
    (path / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))

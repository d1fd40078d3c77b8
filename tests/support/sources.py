"""Sources for tests that compare bytes alone, and so need no torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from .models import write_tokenizer


def plain_llama(folder, hidden=64, layers=1, seed=0):
    """A Hugging Face folder of about 24 * layers * hidden² bytes."""
    width, vocabulary = 3 * hidden, 331
    shapes = {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (hidden // 2, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (width, hidden)),
        "mlp.down_proj": (hidden, width),
    }
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    weights = {f"{name}.weight": random.normal(0, hidden**-0.5, shape).astype("f2") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def files_of(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def anywhere(files):
    """The files, without what a manifest says of where the export lies and of whether it was verified."""
    found = dict(files)
    for name in (name for name in files if name.endswith("weightcast.json")):
        manifest = json.loads(files[name])
        manifest["job"]["source"]["path"] = Path(manifest["job"]["source"]["path"]).name
        manifest.pop("verification", None)
        found[name] = json.dumps(manifest).encode()
    return found


def payload(files):
    """Without the manifest, which names the source."""
    return {name: data for name, data in files.items() if not name.endswith("weightcast.json")}


def plain_adapter(folder, hidden, layers):
    """A PEFT adapter for `plain_llama`, on a matrix that ranks split by rows and one that they split by columns."""
    random, modules = np.random.default_rng(0), ["q_proj", "o_proj"]
    weights = {
        f"base_model.model.model.layers.{index}.self_attn.{module}.lora_{side}.weight": random.normal(0, 0.1, shape)
        for index in range(layers)
        for module in modules
        for side, shape in (("A", (4, hidden)), ("B", (hidden, 4)))
    }
    folder.mkdir()
    save_file({name: values.astype("f4") for name, values in weights.items()}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder

"""`--for ollama` of a model with a tower: Ollama runs what is written, and the rest is refused."""

import base64
import functools
import os
import shutil
import struct
import zlib

import pytest

import weightcast
from oracles.ollama import OllamaError
from support.exports import edit_json
from support.ollama_logits import TOLERANCE, error_in
from support.towers import with_tower
from support.with_vision import with_vision

IS_SWEEP = os.environ.get("WEIGHTCAST_SWEEP") == "all"
GEMMA = {"num_hidden_layers": 6, "layer_types": ("sliding_attention",) * 5 + ("full_attention",)}
RUN = {
    "idefics3": lambda: with_tower("idefics3"),
    "ministral3": lambda: with_tower("mistral3", "ministral3"),
    "gemma3": lambda: with_tower("gemma3", **GEMMA, rope_local_base_freq=10000.0),
}
REFUSED = {
    "qwen3-vl": lambda: with_tower("qwen3_vl"),
    "qwen3.5": lambda: with_tower("qwen3_5"),
    "gemma4": lambda: with_tower("gemma4", pad_token_id=0),
}


def grey_png(side, level):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes([0, *[level] * 3 * side]) * side)
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND")).decode()


def without_template(source, tmp_path):
    """Ollama has its own for Gemma 4."""
    folder = shutil.copytree(source.path, tmp_path / "source")
    with edit_json(folder / "tokenizer_config.json") as config:
        del config["chat_template"]
    return folder


@pytest.mark.parametrize("name", RUN if IS_SWEEP else ["ministral3"])
def test_ollama_computes_the_text_and_takes_an_image(name, ollama, tmp_path):
    source = RUN[name]()
    weightcast.export(source.path, tmp_path / "m.gguf", "gguf", engine="ollama")
    assert error_in(ollama, tmp_path / "m.Modelfile", source) < TOLERANCE
    ask = functools.partial(ollama.generate, "tested", "[img-0]a", options={"num_predict": 8})
    assert ask(images=[grey_png(56, 0)])["logprobs"] != ask(images=[grey_png(56, 255)])["logprobs"]


@pytest.mark.parametrize("name", REFUSED if IS_SWEEP else ["qwen3-vl"])
def test_a_projector_that_it_fails_with_is_refused_until_modalities_text(name, ollama, tmp_path):
    source, out = REFUSED[name](), tmp_path / "m.gguf"
    folder = without_template(source, tmp_path)
    with pytest.raises(weightcast.UnsupportedError, match=r'modalities="text".*engine="llama.cpp"'):
        weightcast.export(folder, out, "gguf", engine="ollama")
    weightcast.export(folder, out, "gguf", engine="llama.cpp")
    (tmp_path / "Modelfile").write_text("FROM ./m.gguf\nFROM ./mmproj-m.gguf\n")
    with pytest.raises(OllamaError):
        ollama.generate(ollama.create(tmp_path / "Modelfile"), "a b")
    report = weightcast.export(folder, out, "gguf", engine="ollama", modalities="text", force=True, verify=True)
    is_wider = "ollama-window-wider" in report.warning_codes
    most_tokens = source.module.config.text_config.sliding_window if is_wider else None
    assert error_in(ollama, tmp_path / "m.Modelfile", source, most_tokens) < TOLERANCE


def test_the_text_of_qwen3_vl_with_experts_runs_too(ollama, tmp_path):
    source = with_vision("qwen3-vl-moe")
    weightcast.export(source.path, tmp_path / "m.gguf", "gguf", engine="ollama", modalities="text")
    assert error_in(ollama, tmp_path / "m.Modelfile", source) < TOLERANCE

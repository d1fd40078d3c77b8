"""What the builder and the server must be told, and what their kernels cannot run."""

from __future__ import annotations

import posixpath
import shlex
from collections.abc import Iterator

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.latent_attention import LatentAttention
from ...common.coded import Coded

SERVER_FILE = "serve.yaml"
BATCH_TOKENS = 8192
"""The default of both programs for the tokens of one step, which a prompt must fit."""
_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)


def windows(config: Config) -> list[int]:
    """The shortest list of window sizes that, repeated, gives every layer's. It is empty if no layer has a window."""
    found = (layer.find(Attention) for layer in config.layers)
    sizes = [min((attention and attention.window) or config.context, config.context) for attention in found]
    if min(sizes) == config.context:
        return []
    return next(sizes[:n] for n in range(1, len(sizes) + 1) if sizes[n:] == sizes[:-n])


def server_files(config: Config) -> dict[str, bytes]:
    """The options of trtllm-serve that have no flag."""
    sizes = windows(config)
    return {SERVER_FILE: f"kv_cache_config:\n  max_attention_window: {sizes}\n".encode()} if sizes else {}


def plugin_faults(config: Config) -> Iterator[Coded]:
    """Why the attention plugin would reject an engine of this model, though the checkpoint loads."""
    if config.find(LatentAttention):
        yield Coded(
            "trtllm-latent-attention",
            "TensorRT-LLM loads this checkpoint, but release 1.3.0rc3 can build no engine with latent attention: its "
            "DeepSeek V2 class fails, and its plugin refuses it. No release is known that can.",
        )
    elif (size := config.first(Attention).head_dim) not in _HEAD_SIZES:
        yield Coded(
            "trtllm-head-size",
            f"TensorRT-LLM's attention plugin has no kernel for heads of {size} channels, so no engine can be built. "
            f"It takes {', '.join(map(str, _HEAD_SIZES))}.",
        )


def builder_settings(context: int, length: int | None = None, batch: int | None = None) -> dict[str, object]:
    """Flags for trtllm-build. Its own defaults reserve memory for 2048 requests, yet stop prompts at 1024 tokens."""
    length = length or min(context, BATCH_TOKENS)
    return {
        "--gemm_plugin": "auto",
        "--max_batch_size": batch or 8,
        "--max_seq_len": length,
        "--max_input_len": length,
        **({"--max_num_tokens": length} if length > BATCH_TOKENS else {}),
    }


def serve_command(engine: str, batch: object, step_tokens: int, has_tokenizer: bool, has_options: bool) -> str:
    """The server's own defaults ask for more requests than the engine has room for, and cut prompts at 8192 tokens."""
    engine = f"./{engine}" if engine.startswith("-") else engine
    words = ["trtllm-serve", engine, "--backend", "trt", "--tokenizer", engine if has_tokenizer else "TOKENIZER_DIR"]
    words += ["--max_batch_size", str(batch)]
    if step_tokens > BATCH_TOKENS:
        words += ["--max_num_tokens", str(step_tokens)]
    if has_options:
        words += ["--extra_llm_api_options", f"{engine}/{SERVER_FILE}"]
    return shlex.join(words)


def build_commands(path: str, context: int) -> list[str]:
    """The builder reads only local folders, and takes one whose name ends in .json for a config file."""
    folder, fetch = path.rstrip("/"), []
    if path.startswith("s3://"):
        folder = f"./{posixpath.basename(folder)}"
        fetch = [shlex.join(["aws", "s3", "sync", path, folder])]
    checkpoint = f"{folder}/" if folder.lower().endswith(".json") else folder
    flags = {"--checkpoint_dir": checkpoint, "--output_dir": f"{folder}-engine"} | builder_settings(context)
    return [*fetch, shlex.join(["trtllm-build", *(str(word) for pair in flags.items() for word in pair)])]

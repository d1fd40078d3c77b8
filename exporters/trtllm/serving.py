"""What the builder and the server must be told, and what their kernels cannot run."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.latent_attention import LatentAttention
from ...common.coded import Coded
from ...common.errors import UnsupportedError
from ..server_options import BATCH_TOKENS, SERVER_FILE, as_argument, cache_options, local_folder, options_files, windows

_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_BATCH = 8


def server_files(config: Config) -> dict[str, bytes]:
    """The options of trtllm-serve that have no flag."""
    return options_files(cache_options(windows(config)))


def refuse_latent_attention(config: Config) -> None:
    """In release 1.3.0rc3 the DeepSeek V2 class fails while it makes its graph, and the plugin rejects the rest."""
    if config.find(LatentAttention):
        raise UnsupportedError(
            "A TensorRT-LLM engine cannot express latent attention: no release is known that builds one with it. "
            "Use `weightcast export hf`, and serve that folder."
        )


def plugin_faults(config: Config) -> Iterator[Coded]:
    """Why the attention plugin would reject an engine of this model, though the checkpoint loads."""
    if (size := config.first(Attention).head_dim) not in _HEAD_SIZES:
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
        "--max_batch_size": batch or _BATCH,
        "--max_seq_len": length,
        "--max_input_len": length,
        **({"--max_num_tokens": length} if length > BATCH_TOKENS else {}),
    }


def serve_command(engine: str, batch: object, step_tokens: int, has_tokenizer: bool, has_options: bool) -> str:
    """The server's own defaults ask for more requests than the engine has room for, and cut prompts at 8192 tokens."""
    engine = as_argument(engine)
    words = ["trtllm-serve", engine, "--backend", "trt", "--tokenizer", engine if has_tokenizer else "TOKENIZER_DIR"]
    words += ["--max_batch_size", str(batch)]
    if step_tokens > BATCH_TOKENS:
        words += ["--max_num_tokens", str(step_tokens)]
    if has_options:
        words += ["--extra_llm_api_options", f"{engine}/{SERVER_FILE}"]
    return shlex.join(words)


def build_commands(path: str, context: int, has_windows: bool = False, has_tokenizer: bool = True) -> list[str]:
    """From an export to an engine. One with windows is right only with serve.yaml, so its server's line follows."""
    folder, fetch = local_folder(path)
    engine = f"{folder}-engine"
    if has_windows:
        build = shlex.join(["weightcast", "build", folder, engine])
        return [*fetch, build, serve_command(engine, _BATCH, BATCH_TOKENS, has_tokenizer, has_options=True)]
    # The builder takes a name that ends in .json for a config file.
    checkpoint = f"{folder}/" if folder.lower().endswith(".json") else folder
    flags = {"--checkpoint_dir": checkpoint, "--output_dir": engine} | builder_settings(context)
    return [*fetch, shlex.join(["trtllm-build", *(str(word) for pair in flags.items() for word in pair)])]

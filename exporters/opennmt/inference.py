"""The config of onmt_translate, and the command that runs it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping

_DECODING = {
    "beam_size": 1,
    "max_length": 64,
    "batch_type": "sents",
    "batch_size": 1,
    "precision": "fp32",
    "self_attn_type": "scaled-dot",
}


def inference_yaml(checkpoint: str, text_options: Mapping[str, object]) -> bytes:
    options = {"model": f"./{checkpoint}", **text_options, **_DECODING}
    lines = [f"{key}: {_yaml(value)}\n" for key, value in options.items()]
    return "".join(["# For onmt_translate, run in this folder. Flags override these values.\n", *lines]).encode()


def command(output: str, config: str) -> str:
    """Runs in the output's folder: the config names its neighbours, so that the folder can be moved."""
    folder = "" if "://" in output else os.path.dirname(output)
    here = '"$OLDPWD"/' if folder else ""
    run = (
        f"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 onmt_translate -config {shlex.quote('./' + config)} "
        f"-src {here}prompts.txt -output {here}completions.txt"
    )
    return f"(cd {shlex.quote(os.path.join('.', folder))} && {run})" if folder else run


def _yaml(value: object) -> str:
    """Text is quoted and escaped to ASCII, since onmt_translate reads the file in the locale's encoding."""
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, str):
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    return str(value).lower()

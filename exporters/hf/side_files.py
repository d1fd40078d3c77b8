"""Which files beside the weights travel to a Hugging Face folder."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from ...canonical.checkpoint import WEIGHT_SUFFIXES, Checkpoint
from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...runtime_formats.manifest import FOLDER_MANIFEST
from ...runtime_formats.safetensors import read_safetensors
from ...runtime_formats.text import as_utf8, read_json
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..source_files import copy_of, files_below, is_licence

_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json|(vocab|merges)\.txt"
    r"|chat_template\.jinja|additional_chat_templates/.*|(tokenizer|spiece|tiktoken)\.model.*"
)
_NOT_FOR_INFERENCE = re.compile(
    r".*\.(md|rst|png|jpe?g|gif|svg|webp|pdf|html|mp4|mp3|wav|ipynb|log|csv|jsonl|sh|pyc|lock|tmp|part|incomplete)"
    r"|(trainer_state|\w+_results|adapter_config|params|mlx_lora_config)\.json|events\.out\..*|latest|zero_to_fp32\.py"
    r"|(training_args|optimizer|scheduler|scaler|rng_state|random_states|adapter_model|consolidated|pytorch_model)\b.*"
    r"|(rng_state|random_states|optimizer|pytorch_model)_.*|.*(rank_?\d+|_states).*\.(pt|bin|safetensors)"
    r"|model(\.(fp16|bf16|fp32))?\.(safetensors|pt|pth|ckpt)|model([.-].*)?\.(bin|index\.json)|model\.safetensors\.index\..*"
    r"|.*-\d+-of-\d+.*|.*\.(gguf|onnx|onnx_data|h5|msgpack|ot|tflite|yalm|distcp|nemo)",
    re.IGNORECASE,
)
"""Documents, a trainer's state, and the same weights in other formats."""
_PARTS = re.compile(r"additional_chat_templates|\w*(tokenizer|processor|feature_extractor|codec)\w*")
"""Folders that transformers loads."""
_LARGEST_UNKNOWN = 256 << 20


def is_tokenizer_file(name: str) -> bool:
    return _TOKENIZER.fullmatch(name) is not None


def side_files(folder: Location, checkpoint: Checkpoint) -> tuple[dict[str, bytes | Tensor], list[str]]:
    """The files by their paths, and warnings."""
    taken, left = travelling(folder, checkpoint)
    return {name: _contents(folder, name) for name in taken}, list(_warnings(taken, left))


def travelling(folder: Location, checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """The paths of the files that a consumer may need, and the names of what stays behind although it may matter."""
    taken: list[str] = []
    left: list[str] = []
    modules = set(_module_folders(folder))
    for name in folder.names():
        is_written = name in ("config.json", FOLDER_MANIFEST, *checkpoint.weight_files)
        if is_written or name.startswith(".") or is_licence(name) or _NOT_FOR_INFERENCE.fullmatch(name):
            continue
        if not (folder / name).is_file():
            is_part = name in modules or _PARTS.fullmatch(name) or "__init__.py" in (folder / name).names()
            taken += files_below(folder, [name]) if is_part else []
        elif _is_needed(folder, name, checkpoint):
            taken.append(name)
        else:
            left.append(name)
    return taken, left


def _contents(folder: Location, name: str) -> bytes | Tensor:
    """transformers reads a config only as plain UTF-8, whatever an editor saved it as."""
    file = folder / name
    return as_utf8(file.read_bytes(), str(file)) if name.endswith("config.json") else copy_of(folder, name)


def _warnings(taken: Collection[str], left: Collection[str]) -> Iterator[str]:
    if code := [name for name in taken if name.endswith(".py")]:
        yield Coded(
            "own-code-copied",
            f"The model's own code is copied, and was not run or checked: {listing(code)}. "
            "A consumer runs it under trust_remote_code, so read it first.",
        )
    if left:
        yield Coded(
            "files-left-behind",
            f"These files look like other copies of the weights, and stay behind: {listing(left)}. "
            "If the model needs one, add --include NAME.",
        )


def _is_needed(folder: Location, name: str, checkpoint: Checkpoint) -> bool:
    """A safetensors file that the index does not name is a further module, unless it repeats the model's tensors."""
    if name.endswith(".safetensors"):
        try:
            return checkpoint.tensors.keys().isdisjoint(read_safetensors(folder / name).tensors)
        except InputError:
            return False
    return not name.endswith(WEIGHT_SUFFIXES) or (folder / name).open().size <= _LARGEST_UNKNOWN


def _module_folders(folder: Location) -> Iterator[str]:
    """sentence-transformers keeps its pooling and dense layers in the folders that modules.json lists."""
    if "modules.json" in folder.names():
        listed = read_json(folder / "modules.json")
        modules = listed if isinstance(listed, list) else []
        yield from (str(module.get("path")).partition("/")[0] for module in modules if isinstance(module, dict))

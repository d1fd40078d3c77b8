"""What a checkpoint's files hold, in either layout."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...common.coded import Coded
from ...common.errors import InputError
from ...common.fields import Fields, list_of, text
from ...runtime_formats.checks import AGAIN
from ...runtime_formats.file_sets import all_tensors
from ...runtime_formats.safetensors import read_safetensors
from ...runtime_formats.torch.reader import Record, read_torch
from ...storage.location import Location
from ...tensors.tensor import Tensor

_OLD_NAMES = {
    r"(layer_norm\w*)\.a_2$": r"\1.weight",
    r"(layer_norm\w*)\.b_2$": r"\1.bias",
    r"^generator\.0\.": "generator.",
}


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    start: str
    """What is put before every prompt, if anything."""

    def id_of(self, token: str) -> int | None:
        return self.tokens.index(token) if token in self.tokens else None

    @property
    def hidden_id(self) -> int | None:
        """The id that attention does not see in a prompt."""
        return self.id_of("<blank>" if "<blank>" in self.tokens else "<unk>")


@dataclass(frozen=True)
class Saved:
    opt: Fields
    vocabulary: Vocabulary
    tensors: dict[str, Tensor]
    warnings: tuple[str, ...]


def read_saved(file: Location) -> Saved:
    saved = read_torch(file)
    opt = saved.get("opt") if isinstance(saved, dict) else None
    if not isinstance(opt, Record) or not isinstance(opt.state, dict):
        raise InputError(f"{file} has no argparse.Namespace under opt, as OpenNMT-py's checkpoints do. {AGAIN}")
    tensors, warnings = (_inside(saved, file), ()) if "model" in saved else _beside(file)
    for old, new in _OLD_NAMES.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    vocabulary = _vocabulary(Fields(saved.get("vocab"), str(file), "vocab."))
    return Saved(Fields(opt.state, str(file)), vocabulary, tensors, warnings)


def _inside(saved: dict[str, Any], file: Location) -> dict[str, Tensor]:
    tensors = {}
    for key, prefix in (("model", ""), ("generator", "generator.")):
        for name, tensor in Fields(saved.get(key) or {}, str(file), f"{key}.").values.items():
            if not isinstance(tensor, Tensor):
                raise InputError(f"{file}: {key} holds {name}, which is not a tensor. {AGAIN}")
            tensors[f"{prefix}{name}"] = tensor
    return tensors


def _beside(file: Location) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """The loader takes every shard that matches, and lets the folder's order decide between two of one name."""
    stem = file.name.removesuffix(".pt")
    shards = [name for name in file.parent.names() if fnmatch.fnmatchcase(name, f"{glob.escape(stem)}.*.safetensors")]
    if not shards and (whole := file.parent / f"{stem}.safetensors").is_file():
        warning = Coded(
            "opennmt-shard-name",
            f"OpenNMT-py's trainer writes {whole}, but its loader only finds it as {stem}.00.safetensors.",
        )
        return read_safetensors(whole).tensors, (warning,)
    if not shards:
        raise InputError(f"{file} holds no weights, and there is no {stem}.00.safetensors beside it. Copy its shards.")
    advice = "OpenNMT-py would load either. Remove the shards of other exports."
    files = (file.parent / shard for shard in shards)
    return all_tensors(files, lambda each: read_safetensors(each).tensors, advice), ()


def _vocabulary(fields: Fields) -> Vocabulary:
    vocabulary = Vocabulary(fields.get("src", list_of(text)), fields.get("decoder_start_token", text, "<s>"))
    tokens = vocabulary.tokens
    if fields.get("data_task", text) == "lm" and fields.get("tgt", list_of(text), tokens) != tokens:
        fault = "differs between src and tgt"
    elif len(set(tokens)) < len(tokens):
        twice = Counter(tokens).most_common(1)[0][0]
        fault = f"has {twice!r} more than once, which moves every later id when OpenNMT-py loads it"
    elif vocabulary.hidden_id is None:
        fault = "has neither <blank> nor <unk>, so OpenNMT-py cannot load it"
    elif vocabulary.start and vocabulary.start not in tokens:
        fault = f"lacks its decoder_start_token {vocabulary.start!r}"
    else:
        return vocabulary
    raise InputError(f"The vocabulary of {fields.origin} {fault}. {AGAIN}")

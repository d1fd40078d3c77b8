"""What shows that a run saved only part of a model which no family describes."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ...canonical.checkpoint import text_section
from ...common.errors import InputError
from ...families.naming import Slot
from ...tensors.tensor import Tensor
from .config import layer_count
from .frozen import ADVICE
from .heads import is_lm_head

_NUMBERED = re.compile(r"(.*?)(?<![^.])(\d{1,9})\.")
_EMBEDDING = re.compile(r"^(?!.*pos).*(emb|wte|shared)")
_OTHER_MODALITY = re.compile(r"vis(ion|ual)|audio|image")
_LAST_RANK = "The files of its last rank are missing, which their names cannot show; or this is another model's config."


def refuse_short(stored: Mapping[str, Tensor], whole: Mapping[str, Slot | Tensor], where: str) -> None:
    """One short tensor may mean a wrong size in the config. Most of them mean that the last rank's file is missing."""
    short = [name for name in whole if name in stored and stored[name].size < math.prod(whole[name].shape)]
    if 2 * len(short) > len(stored):
        raise InputError(
            f"Most tensors in {where} are smaller than the config implies, such as {short[0]}. {_LAST_RANK}"
        )


def refuse_partial(stored: Mapping[str, Tensor], config: Mapping[str, Any], sizes_unknown: bool, where: str) -> None:
    """Any language model has an embedding of its vocabulary, and a numbered list of its layers."""
    text = {name: tensor for name, tensor in stored.items() if not _OTHER_MODALITY.search(name)} or stored
    size = text_section(config).get("vocab_size")
    outside = {name: each for name, each in text.items() if not _NUMBERED.match(name) or "emb" in name}
    tables = {name: each for name, each in outside.items() if len(each.shape) == 2 and not is_lm_head(name)}
    if type(size) is int and not any(each.rows == size for each in tables.values()):
        rows = max((each.rows for name, each in tables.items() if _EMBEDDING.search(name)), default=0)
        if not rows:
            raise InputError(f"{where} holds only part of the model: it has no embedding. {ADVICE}")
        if rows < size and sizes_unknown:
            raise InputError(f"The embedding in {where} has {rows:,} rows, and the config {size:,}. {_LAST_RANK}")
    lists = defaultdict(set)
    for match in filter(None, map(_NUMBERED.match, text)):
        lists[match[1]].add(int(match[2]))
    layers = layer_count(config) or 0
    if sum(map(len, lists.values())) < layers and "num_hidden_groups" not in config:  # ALBERT's layers share weights.
        found = max(map(len, lists.values()), default=0)
        raise InputError(f"{where} holds only part of the model: {found} of its config's {layers} layers. {ADVICE}")

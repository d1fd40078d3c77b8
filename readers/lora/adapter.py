"""A PEFT adapter's files, with its tensors grouped by the module of the base that they belong to."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from ...common.errors import InputError, UnsupportedError, listing
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ...tensors.dtypes import BF16, F16, F32, F64
from ...tensors.tensor import Tensor
from ..hf.weights import SUFFIXES, read_file
from . import CONFIG, WEIGHTS, is_adapter
from .settings import MERGE_WITH_PEFT, Settings
from .update import LowRank, with_rows

_NAME = r"(?:\.(?!weight$|bias$)[^.]+)?"
"""The adapter's own name, such as "default", which only raw state dicts have."""
_ROLES = {
    "a": rf"lora_A{_NAME}\.weight",
    "b": rf"lora_B{_NAME}\.weight",
    "b_bias": rf"lora_B{_NAME}\.bias",
    "embedding_a": rf"lora_embedding_A{_NAME}",
    "embedding_b": rf"lora_embedding_B{_NAME}",
    "magnitude": rf"lora_magnitude_vector{_NAME}(?:\.weight)?",
    "rows": rf"(?:token_adapter\.)?trainable_tokens_delta{_NAME}",
    "copy_weight": rf"modules_to_save{_NAME}\.weight",
    "copy_bias": rf"modules_to_save{_NAME}\.bias",
    "base_weight": r"(?:token_adapter\.)?(?:base_layer|original_module)\.weight",
    "base_bias": r"(?:token_adapter\.)?(?:base_layer|original_module)\.bias",
    "weight": "weight",
    "bias": "bias",
}
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:{})".format("|".join(f"(?P<{k}>{v})" for k, v in _ROLES.items()))
)


@dataclass(frozen=True)
class Change:
    """All that an adapter holds for one module."""

    module: str
    tensors: dict[str, Tensor]
    """By their roles in `_ROLES`."""
    settings: Settings

    def saved(self, kind: str) -> Tensor | None:
        """The "weight" or "bias" that takes the place of the base's."""
        return self.tensors.get(f"copy_{kind}") or self.tensors.get(kind) or self.tensors.get(f"base_{kind}")

    @property
    def base_weight(self) -> Tensor | None:
        """A saved weight of the base's own module, which a tied module shares."""
        plain = None if self.settings.saves_whole(self.module) else self.tensors.get("weight")
        return self.tensors.get("base_weight") or plain

    def beyond_the_shared(self) -> Change:
        """This change without what a tied module shares: `base_weight` and the trained rows."""
        shared = {"base_weight", "rows", *([] if self.settings.saves_whole(self.module) else ["weight"])}
        return replace(self, tensors={role: each for role, each in self.tensors.items() if role not in shared})

    def with_trained_rows(self, table: Tensor) -> Tensor:
        return with_rows(table, self.settings.token_ids(self.module), self.tensors["rows"])

    @property
    def low_rank(self) -> LowRank | None:
        tensors, embedding = self.tensors, bool(self.tensors.keys() & {"embedding_a", "embedding_b"})
        present = tensors.keys() & {"a", "b", "embedding_a", "embedding_b", "magnitude", "b_bias"}
        if not present:
            return None
        a, b = ("embedding_a", "embedding_b") if embedding else ("a", "b")
        if present - {"b_bias"} != {a, b, *(["magnitude"] if self.settings.dora else [])}:
            raise InputError(
                f"The adapter's tensors for {self.module} are incomplete, or do not match use_dora in "
                f"{self.settings.fields.origin}. It has {listing(tensors[role].label for role in sorted(present))}. "
                "Save the adapter again."
            )
        scale = self.settings.scale(self.module, tensors[a].rows)
        return LowRank(tensors[a], tensors[b], scale, embedding, tensors.get("magnitude"), tensors.get("b_bias"))


def read_adapter(location: Location) -> dict[str, Change]:
    folder = location.folder
    if CONFIG not in folder.names():
        below = [name for name in folder.names()[:256] if is_adapter(folder / name) and (folder / name).is_dir()]
        hint = f"Name one of its folders: {listing(below)}." if below else "Give the folder that peft saved."
        raise InputError(f"--lora {location}: {folder} has no {CONFIG}, which holds the adapter's scale. {hint}")
    settings = Settings(read_fields(folder / CONFIG))
    file = _weight_file(location)
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in read_file(file).items():
        match = _KEY.fullmatch(name)
        plain = len(tensor.shape) in (1, 2) and tensor.dtype in (F32, F16, BF16, F64)
        if not match or not plain or match.lastgroup in modules[match["module"]]:
            raise UnsupportedError(f"{tensor.label} is no part of a single, plain LoRA adapter. {MERGE_WITH_PEFT}")
        if not tensor.size:
            raise InputError(f"{tensor.label} is empty, as after sharded training. Gather the weights and save again.")
        modules[match["module"]][str(match.lastgroup)] = tensor
    if not modules:
        raise InputError(f"{file} holds no tensors, so the adapter would change nothing. Save it again.")
    return {module: Change(module, tensors, settings) for module, tensors in modules.items()}


def _weight_file(location: Location) -> Location:
    if location.is_file() and location.name.endswith(SUFFIXES):
        return location
    folder = location.folder
    if name := next((name for name in WEIGHTS if name in folder.names()), None):
        return folder / name
    raise InputError(f"{folder} has an {CONFIG} but neither {' nor '.join(WEIGHTS)}. Download the whole adapter.")

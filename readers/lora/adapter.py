"""A PEFT adapter's files, with its tensors grouped by the module of the base that they belong to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...canonical.checkpoint import WEIGHT_SUFFIXES, WIDE_FLOATS
from ...common.errors import InputError, UnsupportedError, listing
from ...runtime_formats.text import read_fields
from ...runtime_formats.wrapped_names import unwrapped_name
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..hf.weights import read_file
from . import CONFIG, WEIGHTS, is_adapter
from .mlx import MLX_WEIGHTS, from_mlx, is_mlx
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

_OTHER_PARAMETER = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.(?P<name>[^.]+)")
"""A saved module may have any parameters, such as a state-space layer's decay."""
_OF_PEFT = re.compile(r"(^|\.)(lora_|modules_to_save\.|original_module\.|token_adapter\.)")
_ONLY_FOR_GRADIENTS = ".lora_velora_embed"
SAVED = "saved "


@dataclass(frozen=True, eq=False)
class Change:
    """All that an adapter holds for one module."""

    module: str
    tensors: dict[str, Tensor]
    """By their roles in `_ROLES`. Any other parameter is "saved NAME"."""
    settings: Settings

    def saved(self, kind: str) -> Tensor | None:
        """The "weight" or "bias" that takes the place of the base's."""
        return self.tensors.get(f"copy_{kind}") or self.tensors.get(kind) or self.tensors.get(f"base_{kind}")

    def all_saved(self) -> dict[str, Tensor]:
        """Every whole tensor, by its name in the module."""
        usual = {kind: saved for kind in ("weight", "bias") if (saved := self.saved(kind))}
        return usual | {role.removeprefix(SAVED): each for role, each in self.tensors.items() if SAVED in role}

    @property
    def changes_weight(self) -> bool:
        return any(not role.endswith("bias") and SAVED not in role for role in self.tensors)

    @property
    def rows(self) -> int | None:
        """How many outputs the module has, if the adapter tells."""
        telling = self.tensors.get("b") or self.saved("weight") or self.saved("bias")
        return telling.shape[0] if telling and telling.shape else None

    @property
    def base_weight(self) -> Tensor | None:
        """A saved weight of the base's own module, which a tied module shares."""
        plain = None if self.settings.saves_whole(self.module) else self.tensors.get("weight")
        return self.tensors.get("base_weight") or plain

    def beyond_the_shared(self, shares_rows: bool) -> Change:
        """This change without what a tied module shares: `base_weight`, and perhaps the trained rows."""
        shared = {"base_weight", *([] if self.settings.saves_whole(self.module) else ["weight"])}
        shared |= {"rows"} if shares_rows else set()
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
        scale = self.settings.scale(self.module, tensors[a].shape[0])
        return LowRank(tensors[a], tensors[b], scale, embedding, tensors.get("magnitude"), tensors.get("b_bias"))


@dataclass(frozen=True)
class Adapter:
    changes: dict[str, Change]
    """By module."""
    settings: Settings
    where: str


def read_adapter(location: Location) -> Adapter:
    folder = location.folder
    if CONFIG not in folder.names():
        below = [name for name in folder.names()[:256] if is_adapter(folder / name) and (folder / name).is_dir()]
        hint = f"Name one of its folders: {listing(below)}." if below else "Give the folder that peft saved."
        raise InputError(f"--lora {location}: {folder} has no {CONFIG}, which holds the adapter's scale. {hint}")
    fields = read_fields(folder / CONFIG)
    if is_mlx(fields):
        fields, tensors = from_mlx(fields, read_file(_weight_file(location, MLX_WEIGHTS)))
        return adapter_of(tensors, Settings(fields), str(location))
    settings = Settings(fields)
    return adapter_of(read_file(_weight_file(location, WEIGHTS)), settings, str(location))


def adapter_of(tensors: Mapping[str, Tensor], settings: Settings, where: str) -> Adapter:
    """From tensors under peft's names."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if _ONLY_FOR_GRADIENTS in name:
            continue
        module, role = _module_and_role(unwrapped_name(name), tensor)
        if role in modules[module]:
            raise _not_plain(tensor)
        if not tensor.size:
            raise InputError(f"{tensor.label} is empty, as after sharded training. Gather the weights and save again.")
        modules[module][role] = tensor
    if not modules:
        raise InputError(f"{where} holds no tensors, so the adapter would change nothing. Save it again.")
    changes = {module: Change(module, tensors, settings) for module, tensors in modules.items()}
    return Adapter(changes, settings, where)


def _module_and_role(name: str, tensor: Tensor) -> tuple[str, str]:
    if tensor.dtype not in WIDE_FLOATS or (not tensor.shape and _OF_PEFT.search(name)):
        raise _not_plain(tensor)
    if (match := _KEY.fullmatch(name)) and not _OF_PEFT.search(match["module"] + "."):
        return match["module"], str(match.lastgroup)
    if (match := _OTHER_PARAMETER.fullmatch(name)) and not _OF_PEFT.search(name):
        return match["module"], SAVED + match["name"]
    raise _not_plain(tensor)


def _not_plain(tensor: Tensor) -> UnsupportedError:
    return UnsupportedError(f"{tensor.label} is no part of a single, plain LoRA adapter. {MERGE_WITH_PEFT}")


def _weight_file(location: Location, names: Sequence[str]) -> Location:
    if location.is_file() and location.name.endswith(WEIGHT_SUFFIXES):
        return location
    folder = location.folder
    if name := next((name for name in names if name in folder.names()), None):
        return folder / name
    lacking = f"neither {' nor '.join(names)}" if names[1:] else f"no {names[0]}"
    raise InputError(f"{folder} has an {CONFIG} but {lacking}. Download the whole adapter.")

"""The canonical model: a config, exactly the lazy tensors that it implies, and what is known about its text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError, listing
from ..tensors.dtypes import FLOATS, DType
from ..tensors.tensor import Tensor
from .config import Config

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

Check = Callable[[], Iterable[str]]
"""Reads weights to test an assumption that a reader made. Raises InputError, or returns warnings."""


@dataclass(frozen=True)
class Generation:
    bos_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    """Every id that ends generation. The first is the one to use where a target takes only one."""
    pad_id: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Sampling defaults, under the keys of Hugging Face's generation_config.json."""


@dataclass(frozen=True)
class Origin:
    """How a model was loaded: what a manifest records, so that `verify` can load it again."""

    source: str | None = None
    """None for a model in memory."""
    lora: str | None = None
    tokenizer: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For "source", "lora" and "tokenizer": the identity of each file opened so far. Lazy reads add to it."""
    in_memory: bool = True
    """Whether any input is an object, which has no identity: such a job is neither resumed nor skipped."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A lazy model. Making one reads no weights."""

    config: Config
    tensors: Mapping[str, Tensor]
    """By the names of `Config.shapes`, as the source stores them: never rounded."""
    layout: str
    """The kind of checkpoint that it was read from."""
    family: str | None = None
    """Hugging Face's model_type, if known. It only breaks ties between classes that compute the same."""
    tokenizer: Tokenizer | None = None
    generation: Generation = Generation()
    warnings: tuple[str, ...] = ()
    """What the reader had to guess, and what the layout had lost."""
    checks: tuple[Check, ...] = ()
    """Run before an export writes anything."""
    origin: Origin = Origin()
    source_dtype: DType | None = None
    """The dtype that the model was made in, if dequantising or merging has made its tensors fp32."""

    def __post_init__(self) -> None:
        shapes = self.config.shapes()
        if missing := [name for name in shapes if name not in self.tensors]:
            raise InputError(
                f"The checkpoint lacks tensors that its config calls for: {listing(missing)}. "
                "Fetch the whole checkpoint, or correct the config with --set."
            )
        if extra := [tensor.label or name for name, tensor in self.tensors.items() if name not in shapes]:
            raise InputError(
                f"The config has no place for: {listing(extra)}. "
                "Leaving them out could change the model: correct the config with --set, or remove them."
            )
        for name, shape in shapes.items():
            tensor = self.tensors[name]
            if tensor.shape != shape:
                raise InputError(
                    f"{tensor.label or name} has shape {list(tensor.shape)}, but the config implies {list(shape)}. "
                    "If the weights are right, correct the config with --set KEY=VALUE."
                )
            if tensor.dtype not in FLOATS:
                raise InputError(
                    f"{tensor.label or name} holds {tensor.dtype} values with no scale that weightcast knows. "
                    "Export from the unquantised model."
                )

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __repr__(self) -> str:
        return f"<Model {self.family or 'decoder'} from {self.layout}, {self.parameters:,} parameters>"

    @property
    def head(self) -> Tensor:
        """The output matrix, which is the embedding if they are tied."""
        return self["embed.weight" if self.config.head.tied else "head.weight"]

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def dtype(self) -> DType:
        """The dtype of most parameters, as the source has them."""
        if self.source_dtype is not None:
            return self.source_dtype
        sizes: Counter[DType] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.size
        return sizes.most_common(1)[0][0]

    def require_tokenizer(self, target: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{target} needs a tokenizer, and the source has none. Give one with --tokenizer PATH.")
        return self.tokenizer

"""A model as a reader gives it: lazy tensors, what they mean, and what is known about its text."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from ..common.errors import InputError, UnsupportedError, listing
from ..tensors.dtypes import FLOATS, DType
from ..tensors.tensor import Tensor
from .card import Card
from .checkpoint import Checkpoint
from .config import Config
from .generation import Generation
from .parts.layer import Layer
from .pooling import Pooling
from .quantization import Quantization

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

Check = Callable[[], Iterable[str]]
"""Reads weights to test an assumption that a reader made. Raises InputError, or returns warnings."""


@dataclass(frozen=True)
class Origin:
    """How a model was loaded: what a manifest records, so that `verify` can load it again."""

    source: str | None = None
    """None for a model in memory."""
    loras: tuple[str, ...] = ()
    """The adapters, in the order in which they were merged."""
    tokenizer: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For "source", "tokenizer", "config", "lora 1" and so on: the identity of each file that has been opened."""
    in_memory: bool = True
    """Whether any input is an object, which has no identity: such a job is neither resumed nor skipped."""
    config: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Model(ABC):
    """A lazy model: a `DecoderModel` or a `ByNameModel`. Making one reads no weights."""

    tensors: Mapping[str, Tensor]
    """In the types that the source stores: never rounded."""
    layout: str
    """The kind of checkpoint that it was read from."""
    family: str | None = None
    """Hugging Face's model_type, if known. It only breaks ties between classes that compute the same."""
    tokenizer: Tokenizer | None = None
    generation: Generation = field(default_factory=Generation)
    warnings: tuple[str, ...] = ()
    """What the reader had to guess, and what the layout had lost."""
    checks: tuple[Check, ...] = ()
    """Run before an export writes anything."""
    origin: Origin = Origin()
    source_dtype: DType | None = None
    """The dtype that the model was made in, if dequantising or merging has made its tensors fp32."""
    trained_dtype: DType | None = None
    """The dtype that a run computed in, if its tensors are fp32 master copies. Every target takes it by default."""
    checkpoint: Checkpoint | None = None
    """What a Hugging Face source stores. `as_stored` says whether that is still this model."""
    folder: Any = None
    """The `storage.Location` of the source's folder, from which licences and other files travel."""
    quantization: Quantization = field(default_factory=Quantization)
    card: Card = field(default_factory=Card)
    """What the weights' own file states. A README.md is read only by the targets that have a place for it."""

    depth: ClassVar[str]
    """What reports call this kind of model."""

    @abstractmethod
    def as_decoder(self) -> DecoderModel:
        """This model, for work that needs its arithmetic. Raises UnsupportedError if it is known by name only."""

    def as_whole(self) -> DecoderModel:
        """As `as_decoder`, but also the decoder within an embedding model or a wrapper, with what lies around it."""
        return self.as_decoder()

    @property
    def as_stored(self) -> Checkpoint | None:
        """The checkpoint, unless the model has been rewritten since it was read."""
        return self.checkpoint

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __repr__(self) -> str:
        return f"<Model {self.family or 'decoder'} from {self.layout}, {self.parameters:,} parameters>"

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def dtype(self) -> DType:
        """The dtype of most parameters, as the source has them."""
        if self.trained_dtype is not None:
            return self.trained_dtype
        if self.source_dtype is not None:
            return self.source_dtype
        return self._stored_dtype

    @cached_property
    def _stored_dtype(self) -> DType:
        sizes: Counter[DType] = Counter()
        for (dtype, shape), count in Counter(map(attrgetter("dtype", "shape"), self.tensors.values())).items():
            sizes[dtype] += count * math.prod(shape)
        return sizes.most_common(1)[0][0]

    def require_tokenizer(self, target: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{target} needs a tokenizer, and the source has none. Give one with --tokenizer PATH.")
        return self.tokenizer


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DecoderModel(Model):
    """The canonical model: a config, and exactly the tensors that it implies, by the names of `Config.shapes`."""

    depth = "modelled"
    config: Config
    pooling: Pooling | None = None
    """Set for an embedding model or a reranker, which generates no text."""
    drafts: tuple[DraftLayer, ...] = ()
    """A GGUF file's. Those of a Hugging Face folder stay in its checkpoint."""
    wrapper: Checkpoint | None = None
    """The model with vision that it was taken out of, if no family reads that as a whole."""
    _checked: tuple[Config, Mapping[str, Tensor]] | None = None
    """What `replace` need not check again, which is slow for a large mixture."""

    def as_decoder(self) -> DecoderModel:
        return self

    @property
    def as_stored(self) -> Checkpoint | None:
        reading = self.checkpoint.reading if self.checkpoint else None
        is_rewritten = reading and (reading.tensors is not self.tensors or reading.config != self.config)
        return None if is_rewritten else self.checkpoint

    @property
    def head(self) -> Tensor:
        """The output matrix, which is the embedding if they are tied."""
        return self["embed.weight" if self.config.head.tied else "head.weight"]

    def __post_init__(self) -> None:
        is_checked = self._checked and self._checked[0] is self.config and self._checked[1] is self.tensors
        if not is_checked:
            self._check_tensors()
            object.__setattr__(self, "_checked", (self.config, self.tensors))

    def _check_tensors(self) -> None:
        """In one pass, and without a second list of a mixture's names unless there is a fault."""
        count, missing = 0, []
        for name, shape in self.config.named_shapes():
            count += 1
            if (tensor := self.tensors.get(name)) is None:
                missing.append(name)
            elif tensor.shape != shape:
                raise InputError(
                    f"{tensor.label or name} has shape {list(tensor.shape)}, but the config implies {list(shape)}. "
                    "If the weights are right, correct the config with --set KEY=VALUE."
                )
            elif tensor.dtype not in FLOATS:
                raise InputError(
                    f"{tensor.label or name} holds {tensor.dtype} values with no scale that weightcast knows. "
                    "Export from the unquantised model."
                )
        if missing:
            raise InputError(
                f"The checkpoint lacks tensors that its config calls for: {listing(missing)}. "
                "Fetch the whole checkpoint, or correct the config with --set."
            )
        if count < len(self.tensors):
            shapes = self.config.shapes()
            extra = [tensor.label or name for name, tensor in self.tensors.items() if name not in shapes]
            raise InputError(
                f"The config has no place for: {listing(extra)}. "
                "Leaving them out could change the model: correct the config with --set, or remove them."
            )


@dataclass(frozen=True)
class DraftLayer:
    """A multi-token prediction layer, with which a server drafts tokens for the model to confirm.

    It normalises the next token's embedding and the last hidden state, joins and projects them, and decodes that.
    """

    decoder: DecoderModel
    """Its one layer and its final norm, with the model's embedding and an lm_head. All gains are whole."""
    projection: Tensor
    embedding_norm: Tensor
    hidden_norm: Tensor
    has_own_head: bool

    @property
    def layer(self) -> Layer:
        return self.decoder.config.layers[0]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Its own."""
        shared = ("embed.",) if self.has_own_head else ("embed.", "head.")
        own = {name: each for name, each in self.decoder.tensors.items() if not name.startswith(shared)}
        joint = {"projection": self.projection, "embedding_norm": self.embedding_norm, "hidden_norm": self.hidden_norm}
        return own | joint


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ByNameModel(Model):
    """A Hugging Face model that no family describes. Its tensors are its checkpoint's."""

    depth = "by name"
    checkpoint: Checkpoint = field()
    reason: str
    """Why no family reads it."""
    opener: Callable[[ByNameModel], DecoderModel] | None = None
    """Finds the decoder within it, for `as_whole`."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, reason: str) -> ByNameModel:
        stated = checkpoint.config.get("model_type")
        model_type = stated if isinstance(stated, str) else None
        return cls(checkpoint.tensors, "hf", model_type, checkpoint=checkpoint, reason=reason)

    def as_decoder(self) -> NoReturn:
        raise self.refusal()

    def as_whole(self) -> DecoderModel:
        return self.opener(self) if self.opener else self.as_decoder()

    def refusal(self) -> UnsupportedError:
        """The error for work that needs the model's arithmetic."""
        return UnsupportedError(
            f"{self.reason} This {self.family or 'model'} checkpoint is therefore known by name only: "
            "`weightcast export hf` takes it as it is."
        )

    @cached_property
    def _stored_dtype(self) -> DType:
        return self.checkpoint.dtype

"""What an exporter declares, and the verdict that follows from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field
from typing import Any, Generic, TypeVar, cast

from ..canonical.features import FEATURES, features_of
from ..canonical.model import DecoderModel, Model
from ..common.errors import InputError, UnsupportedError
from ..common.fields import list_of, text
from ..runtime_formats.plan import Plan
from ..tensors import dtypes
from ..tensors.dtypes import DType


def option(default: Any, help: str, *, kind: Callable[[Any], Any] | None = None, choices: Sequence[str] = ()) -> Any:
    """Declare a field of `Options`. It becomes a flag, a keyword of `export` and a recipe key.

    `kind` parses a value, as those of `canonical.fields` do; text among `choices` needs none.
    """
    return field(default=default, metadata={"help": help, "kind": kind, "choices": tuple(choices)})


def engine_option(engines: Sequence[str]) -> Any:
    """Declare `--for`, as the field `engine`: Python reserves the word `for`."""
    declared = option(None, "The engine that will run it. Default: as many as can.", choices=engines)
    return field(default=None, metadata={**declared.metadata, "flag": "for"})


def flag_of(declared: Field[Any]) -> str:
    """The name of an option's flag and of its recipe key, with underscores between words."""
    return str(declared.metadata.get("flag", declared.name))


@dataclass(frozen=True)
class Options:
    """A target derives its own options from these, and may declare `dtype` again with other choices."""

    dtype: str | None = option(None, "Weight type. Default: the source's.", choices=("fp32", "fp16", "bf16"))
    modalities: str | None = option(
        None, "Of a model with vision or audio: all of it (hf, gguf), or its language model.", choices=("all", "text")
    )
    include: tuple[str, ...] = option(
        (), "Copy the source's files that match this pattern. Only for an output that is a folder.", kind=list_of(text)
    )

    def dtype_for(self, model: Model) -> DType:
        """The dtype asked for, else the source's own, else fp32."""
        if self.dtype:
            return dtypes.BY_NAME[self.dtype]
        return model.dtype if model.dtype in (dtypes.F16, dtypes.BF16) else dtypes.F32


ModelT = TypeVar("ModelT", bound=Model)
OptionsT = TypeVar("OptionsT", bound=Options)


class MissingFeatureError(UnsupportedError):
    """A target lacks features of the model. The application adds which targets have them."""

    def __init__(self, target: str, features: Sequence[str], detail: str = "") -> None:
        described = "; ".join(f"{FEATURES[name].description} ({name})" for name in features)
        message = f"{target} cannot express this model's use of {described}. {detail}".strip()
        if all(FEATURES[name].droppable for name in features):
            message += f" To export without it, at a cost in accuracy, add {' '.join(f'--drop {f}' for f in features)}."
        super().__init__(message)


@dataclass(frozen=True)
class Exporter(Generic[ModelT, OptionsT]):
    """A target. Its functions are given a `DecoderModel`, or any `Model` if it is `by_name`."""

    name: str
    summary: str
    """One line, for --help."""
    options: type[OptionsT]
    features: Collection[str]
    """Those of `canonical.features` that the target can express. A model with any other is refused."""
    check: Callable[[ModelT, OptionsT], Iterable[str]]
    """Raises for what `features` cannot rule out, and returns the caveats. It looks at the config alone."""
    plan: Callable[[ModelT, OptionsT, str], Plan]
    """Called after `check`, with the output's file or folder name. It reads no weights."""
    suffix: str | None = None
    """That of the output file, or None if the output is a folder."""
    examples: Sequence[str] = ()
    facts: Callable[[ModelT], Mapping[str, Any]] = lambda model: {}
    """What `inspect` shows beside the verdict, such as the tp values that work."""
    by_name: bool = False
    """Whether it takes a model that is known by name only, and all the modalities of any."""
    whole: bool = False
    """Whether it also takes what lies around a decoder: a model's `pooling`, and its towers."""
    prepare: Callable[[ModelT, OptionsT], ModelT] = lambda model, options: model
    """Gives the model as this target sees it, before anything else is asked."""

    def narrow(self, model: Model) -> ModelT:
        """The model as the type that this target takes, or UnsupportedError."""
        if self.by_name or self.whole:
            return cast(ModelT, model if self.by_name else model.as_whole())
        decoder = model.as_decoder()
        if decoder.pooling:
            raise UnsupportedError(f"This is {decoder.pooling.task}, and {self.name} holds only text generators.")
        return cast(ModelT, decoder)

    def judge(self, model: Model, options: OptionsT) -> list[str]:
        """The verdict: no caveats for exact, some caveats, or UnsupportedError."""
        model = self.narrow(model)
        if not (self.by_name or self.whole):
            _refuse_other_modalities(self.name, model, options)
        if options.include and self.suffix:
            raise InputError(f"--include copies files into a folder, and {self.name} writes a file. Leave it out.")
        features = features_of(model.config) if isinstance(model, DecoderModel) else ()
        if lacking := [name for name in features if name not in self.features]:
            raise MissingFeatureError(self.name, lacking)
        return list(self.check(model, options))


AnyExporter = Exporter[Any, Any]


def _refuse_other_modalities(target: str, model: Model, options: Options) -> None:
    if options.modalities == "all" and model.checkpoint and model.checkpoint.is_wrapper:
        raise UnsupportedError(f"{target} holds a language model alone. Use --modalities text, or `export hf`.")

"""Whether a folder keeps the form of its source, or is written anew by a family."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.checkpoint import Checkpoint
from ...canonical.model import ByNameModel, Model
from ...canonical.tokenizer import kimi
from ...common.errors import InputError, UnsupportedError, listing
from ...runtime_formats import mlx
from ...runtime_formats.quantized import without_losses
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from .options import HfOptions
from .quant.choice import keeps, undoes, with_floats


def stored_form(model: Model, options: HfOptions) -> Checkpoint | None:
    """The checkpoint to write under its own names. None if the model is to be written by its family."""
    checkpoint = model.as_stored
    if checkpoint is None:
        return None
    if checkpoint.is_wrapper and options.modalities == "text":
        if isinstance(model, ByNameModel):
            raise model.refusal()
        return None
    reading = checkpoint.reading
    is_respelled = reading and reading.is_respelled and not checkpoint.is_wrapper
    return None if is_respelled and not keeps(model, options) else checkpoint


def prepare(model: Model, options: HfOptions) -> Model:
    """What only the canonical model loses is no loss to a folder that keeps its source's form."""
    checkpoint, is_kept = stored_form(model, options), keeps(model, options)
    if is_kept:
        model = replace(model, warnings=without_losses(model.warnings))
    if is_kept and options.engine:
        from .quant.moving import unpacked_for

        model = unpacked_for(model, options.engine)
    if model.checkpoint and _has_foreign_tokenizer(model, model.checkpoint):
        model = replace(model, tokenizer=None)
    if checkpoint is None:
        return model
    losses = checkpoint.reading.losses if checkpoint.reading else ()
    model = replace(model, warnings=tuple(warning for warning in model.warnings if warning not in losses))
    if undoes(model, options):
        model = with_floats(model, checkpoint)
    return model


def refuse_mlx_towers(model: Model, checkpoint: Checkpoint) -> None:
    """The reader has refused a language model that MLX rearranged."""
    if model.folder is None or not checkpoint.is_wrapper or "quantization" in checkpoint.config:
        return
    files = checkpoint.weight_files if model.layout == "hf" else ()
    if odd := mlx.rearranged(checkpoint.tensors, model.folder, files):
        raise UnsupportedError(
            f"{checkpoint.where} was converted for MLX, which rearranges {listing(odd, 2)}. {mlx.ADVICE} "
            "Or add --modalities text for its language model alone."
        )


def _has_foreign_tokenizer(model: Model, checkpoint: Checkpoint) -> bool:
    """One that only its own class reads right. Its files travel as they are."""
    tokenizer = model.tokenizer
    if tokenizer is None or tokenizer is not checkpoint.tokenizer:
        return False
    if tokenizer.origin.endswith(kimi.FILE):
        return True
    try:
        tokenizer.files()
    except InputError as error:
        if isinstance(error, UnsupportedError):
            return True
        if not tokenizer.origin.endswith("tokenizer.json"):
            return isinstance(model, ByNameModel) or _names_code(model.folder)
    return False


def _names_code(folder: Location | None) -> bool:
    """Whether the tokenizer is a class of the model's own code."""
    file = folder / "tokenizer_config.json" if folder else None
    return file is not None and file.is_file() and "auto_map" in read_fields(file)

"""The files of an export. All are named after the checkpoint, so that several can share a folder."""

from __future__ import annotations

import glob
from collections.abc import Mapping

from ...canonical.model import DecoderModel
from ...common.coded import Coded
from ...common.errors import InputError
from ...runtime_formats.plan import OutputFile, Plan, small_files
from ...runtime_formats.safetensors import safetensors_file
from ...runtime_formats.torch.writer import torch_file
from ...tensors.dtypes import name_of
from ...tensors.tensor import Tensor
from .inference import command, inference_yaml
from .model_options import model_opt
from .options import OpenNmtOptions
from .rewrite import fit
from .subwords import subwords
from .tensors import decoder_and_generator
from .vocabulary import vocabulary

_NUMBERED = ".[0-9][0-9].safetensors"
_PROMPTS = "prompts.txt is yours to write: one prompt a line, with ｟newline｠ for a line break."


def plan(model: DecoderModel, options: OpenNmtOptions, name: str) -> Plan:
    stem, dtype, sharded = name.removesuffix(".pt"), options.dtype_for(model), options.file_format == "safetensors"
    tokenizer = model.require_tokenizer("opennmt")
    text = subwords(tokenizer, stem)
    vocab = vocabulary(model, tokenizer, text.spelling)
    fitted = fit(model, dtype)
    decoder, generator = decoder_and_generator(fitted, len(vocab.tokens))
    checkpoint = {
        "vocab": {"src": vocab.tokens, "tgt": vocab.tokens, "data_task": "lm", "decoder_start_token": vocab.start},
        "opt": model_opt(fitted.config),
    }
    if sharded:
        tensors = decoder | {f"generator.{part}": tensor for part, tensor in generator.items()}
        weights = [torch_file(name, checkpoint), *_shards(stem, tensors, options.shards or 1)]
    else:
        weights = [torch_file(name, checkpoint | {"model": decoder, "generator": generator})]
    config = f"{stem}.yaml"
    beside = {
        config: inference_yaml(name, text.options),
        f"{stem}.vocab.txt": "".join([token.replace("\n", "｟newline｠") + "\n" for token in vocab.tokens]).encode(),
        **text.files,
    }
    notes = [*vocab.notes, _PROMPTS]
    if any(tensor.dtype != dtype for tensor in decoder.values()):
        notes.insert(0, "Tensors that had to be rescaled for OpenNMT-py are stored in fp32, to round them only once.")
    return Plan(
        [*weights, *small_files(beside)],
        usage=lambda output: [command(output, config)],
        warnings=[*vocab.warnings, *text.warnings, *([] if sharded else _ctranslate2_warnings(fitted))],
        notes=notes,
        # The loader takes every match of STEM.*.safetensors, unless the weights are in the .pt.
        claims=[glob.escape(stem) + (".*.safetensors" if sharded else _NUMBERED)],
        spoils=[glob.escape(stem[:at]) + _NUMBERED for at, letter in enumerate(stem) if sharded and letter == "."],
        chosen={"dtype": name_of(dtype), "format": options.file_format, "shards": len(weights) - 1 or None},
    )


def _ctranslate2_warnings(fitted: DecoderModel) -> list[str]:
    """CTranslate2 converts the single file too, and reads neither rope's base nor its width from it."""
    attention = fitted.config.layers[0].attention
    if attention.rope is None or (attention.rope.theta == 10000 and not attention.has_partial_rope):
        return []
    return [
        Coded(
            "ctranslate2-rope",
            "CTranslate2's converter would make another model of this checkpoint, as it turns whole heads with a rope "
            "base of 10000. OpenNMT-py itself is right. For CTranslate2, convert what `weightcast export hf` writes.",
        )
    ]


def _shards(stem: str, tensors: Mapping[str, Tensor], count: int) -> list[OutputFile]:
    """Runs of tensors of about equal size, none empty."""
    if glob.escape(stem) != stem:
        raise InputError(
            f"OpenNMT-py looks for shards by a pattern, so it cannot find those of {stem!r}. "
            "Choose a name without [, * and ?, or use --format pytorch."
        )
    if count > len(tensors):
        raise InputError(f"--shards {count} is more than the model's {len(tensors)} tensors. Ask for fewer.")
    total, done = sum(tensor.nbytes for tensor in tensors.values()), 0
    shards: list[dict[str, Tensor]] = []
    for index, (name, tensor) in enumerate(tensors.items()):
        is_full = (done + tensor.nbytes // 2) * count >= total * len(shards)
        if is_full or len(tensors) - index == count - len(shards):
            shards.append({})
        shards[-1][name] = tensor
        done += tensor.nbytes
    return [safetensors_file(f"{stem}.{n:02}.safetensors", shard, {"format": "pt"}) for n, shard in enumerate(shards)]

"""`weightcast compat`: the command lines of the targets' own converters.

They are parsed by argparse, as the originals are, so that abbreviations and optional values mean the same.
"""

from __future__ import annotations

import shlex
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import click

from ..app.exporting import export
from ..app.loading import load
from ..canonical.model import Model
from ..common.coded import Coded
from ..common.errors import InputError, UnsupportedError
from ..tensors.dtypes import BF16
from .export import print_report
from .printing import show, warn
from .progress import progress_display

EXAMPLES = """\b
Examples:
  weightcast compat yalm mistral.yalm Mistral-7B/ --dtype fp16
  weightcast compat opennmt --model_dir llama/7B --tokenizer_model llama/tokenizer.model --output llama.pt
  weightcast compat trtllm --model_dir Llama-3.1-8B/ --output_dir ckpt/ --tp_size 2"""


class _Store(Action):
    """The last value of a repeated flag counts, as in the originals, but not in silence."""

    given: object = None

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        if self.given not in (None, value) and self.help != SUPPRESS:
            warn([Coded("repeated-flag", f"{flag} is given as {self.given} and as {value}. The last counts.")])
        self.given = value
        setattr(namespace, self.dest, value)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise click.UsageError(f"{message}.")


@click.group("compat", epilog=EXAMPLES)
def command() -> None:
    """Take an original converter's command line unchanged. As there, an earlier export is replaced without asking."""


def _converter(flags: Callable[[ArgumentParser], None]) -> Callable[[Callable[[Namespace], None]], click.Command]:
    """Make a subcommand of a function that is named after its target."""

    def register(convert: Callable[[Namespace], None]) -> click.Command:
        target = convert.__name__.lstrip("_")
        settings = {"ignore_unknown_options": True}

        @command.command(target, help=convert.__doc__, add_help_option=False, context_settings=settings)
        @click.argument("words", nargs=-1, type=click.UNPROCESSED)
        def run(words: tuple[str, ...]) -> None:
            parser = _Parser(f"weightcast compat {target}", description=convert.__doc__)
            parser.register("action", None, _Store)
            flags(parser)
            if {"-h", "--help"}.intersection(words):
                return show(parser.format_help().rstrip())
            arguments, others = parser.parse_known_args(words)
            if others:
                names = [word.partition("=")[0] for word in others if word.startswith("-")] or others
                raise InputError(
                    f"compat {target} does not take {', '.join(names)}. "
                    f"Leave it out, or see `weightcast export {target} --help` for what weightcast can do."
                )
            convert(arguments)

        return run

    return register


def _export(source: str, out: str, target: str, model: Model | None = None, **options: Any) -> None:
    """`model` is the source, if that is loaded already. A refusal may name flags that only `export` has."""
    try:
        with progress_display() as progress:
            report = export(model or source, out, target, force=True, progress=progress, **options)
    except UnsupportedError as error:
        line = _export_command(source, out, target, options)
        raise UnsupportedError(f"{error} To change its flags, spell this command as `{line}`.") from None
    print_report(report)


def _export_command(source: str, out: str, target: str, options: Mapping[str, Any]) -> str:
    words = ["weightcast", "export", target, source, out]
    for name, value in options.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words)


def _yalm_flags(parser: ArgumentParser) -> None:
    parser.add_argument("output")
    parser.add_argument("input")
    parser.add_argument("--dtype", choices=("fp32", "fp16", "fp8"), default="fp16")


@_converter(_yalm_flags)
def _yalm(given: Namespace) -> None:
    """yalm's convert.py. It writes the upstream profile, and refuses a model that does not fit it."""
    try:
        _export(given.input, given.output, "yalm", dtype=given.dtype, profile="upstream")
    except UnsupportedError as error:
        if "--drop rope-scaling" not in str(error):
            raise
        whole = _export_command(given.input, given.output, "yalm", {"dtype": given.dtype})
        raise UnsupportedError(
            "compat yalm writes for upstream yalm, which has no rope scaling, and would compute other logits. "
            f"For the exact model, which `weightcast run` takes, use `{whole}`. For upstream yalm, at a cost in "
            f"accuracy, use `{whole} --profile upstream --drop rope-scaling`."
        ) from None


def _opennmt_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--tokenizer_model", help="default: the model's own tokenizer")
    parser.add_argument("--output", required=True)
    parser.add_argument("--format", choices=("pytorch", "safetensors"), default="pytorch")
    parser.add_argument("--nshards", type=int, default=1)
    parser.add_argument("--token", help=SUPPRESS)  # It would otherwise pass for --tokenizer_model.


@_converter(_opennmt_flags)
def _opennmt(given: Namespace) -> None:
    """OpenNMT-py's convert_llama.py and convert_HF.py. It writes fp16."""
    if given.token:
        raise InputError("compat opennmt does not take --token. Set HF_TOKEN in the environment instead.")
    if given.format == "pytorch" and given.nshards != 1:
        raise InputError(f"--nshards {given.nshards} needs --format safetensors.")
    layout = {"format": given.format, "shards": given.nshards if given.format == "safetensors" else None}
    _export(given.model_dir, given.output, "opennmt", tokenizer=given.tokenizer_model, dtype="fp16", **layout)


def _trtllm_flags(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model_dir")
    source.add_argument("--meta_ckpt_dir")
    parser.add_argument("--output_dir", default="tllm_checkpoint")
    for flag, default in (("--tp_size", 1), ("--pp_size", 1), ("--moe_tp_size", -1), ("--moe_ep_size", -1)):
        parser.add_argument(flag, type=int, default=default, metavar="N")
    parser.add_argument("--dtype", choices=("auto", "float16", "bfloat16", "float32"), default="auto")
    parser.add_argument("--use_parallel_embedding", action="store_true")
    parser.add_argument("--embedding_sharding_dim", type=int, choices=(0, 1), default=0)
    parser.add_argument("--use_weight_only", action="store_true")
    parser.add_argument("--weight_only_precision", nargs="?", const="int8", metavar="{int8,int4}")
    parser.add_argument("--workers", type=int, metavar="N", help="no effect: all ranks are written in one pass")
    parser.add_argument("--load_model_on_cpu", action="store_true", help="no effect: no GPU is ever used")


@_converter(_trtllm_flags)
def _trtllm(given: Namespace) -> None:
    """TensorRT-LLM's convert_checkpoint.py. --dtype auto turns an fp32 source into fp16."""
    source = given.model_dir or given.meta_ckpt_dir
    model = load(source)
    options = {"tp": given.tp_size, "pp": given.pp_size, "dtype": given.dtype}
    if given.dtype == "auto":
        options["dtype"] = "bf16" if model.dtype == BF16 else "fp16"
    if given.use_parallel_embedding:
        options["parallel_embedding"] = ("vocab", "hidden")[given.embedding_sharding_dim]
    if model.as_decoder().config.layers[0].experts:
        sizes = {"moe_tp": given.moe_tp_size, "moe_ep": given.moe_ep_size}
        options |= {name: size for name, size in sizes.items() if size != -1}
    if given.use_weight_only:
        precision = given.weight_only_precision or "int8"
        options["quant"] = f"{precision}-wo" if precision in ("int8", "int4") else precision
    elif given.weight_only_precision:
        warn([Coded("flag-without-effect", "--weight_only_precision has no effect without --use_weight_only.")])
    _export(source, given.output_dir, "trtllm", model, **options)

"""The command line. Results go to stdout, progress and messages to stderr."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

import click

from ..common.errors import StorageError, WeightcastError, without_secrets
from ..version import __version__
from .printing import error_json, print_json, say
from .repeats import refuse_lost_values
from .streams import drop_unwritable, prepare_streams

COMMANDS = {
    "export": "Write a model as Hugging Face, TensorRT-LLM, GGUF, yalm, ONNX or OpenNMT-py files.",
    "inspect": "Show what a checkpoint is, and which targets can take it.",
    "plan": "List the ways to serve a model with TensorRT-LLM on some GPUs, and recommend one.",
    "verify": "Prove an export against its source.",
    "compare": "Measure how close two models' predictions are: KL, top-1 and perplexity.",
    "run": "Generate text from an export or a source.",
    "build": "Build a TensorRT-LLM engine from an export.",
    "apply": "Make the exports of a recipe file.",
    "compat": "Take an original converter's command line unchanged.",
}
EXAMPLES = """\b
Examples:
  weightcast inspect HuggingFaceTB/SmolLM2-135M-Instruct
  weightcast export trtllm ./llama-3.1-8b out/llama --tp 2 --verify
  weightcast export yalm HuggingFaceTB/SmolLM2-135M-Instruct smol.yalm
  weightcast run smol.yalm --prompt "The capital of France is"

\b
Exit codes: 0 done, 1 failed while working, 2 refused, 3 verification failed."""


class _Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f".{cmd_name}", __name__).command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="weightcast %(version)s")
def cli() -> None:
    """Export LLM checkpoints for inference engines: right or refused, at copy speed, in constant memory."""


class _Terminated(BaseException):
    pass


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and turn every failure into one message and an exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        prepare_streams()
        atexit.register(drop_unwritable)
        signal.signal(signal.SIGTERM, _terminate)  # The first process of a container would otherwise ignore it.
        gc.set_threshold(200_000)  # Imports, tokenizers and plans make many objects, and hardly any garbage.
        atexit.register(gc.freeze)  # Nor need they be searched for any at the end.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")  # Its threads spin for 2^22 cycles, not 0.1 s.
        if arguments[:1] not in (["run"], ["build"]):  # The rest have threads of their own, and idle BLAS ones spin.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        refuse_lost_values(cli, arguments, click.Context(cli))
        return cli.main(arguments, "weightcast", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = f" See '{context.command_path} --help'." if context else ""
        kind, message, code = "UsageError", error.format_message() + hint, 2
    except WeightcastError as error:
        public = next(cls for cls in type(error).__mro__ if cls.__name__ in sys.modules["weightcast"].__all__)
        kind, message, code = public.__name__, str(error), error.exit_code
    except (OSError, MemoryError) as error:
        kind, message, code = StorageError.__name__, str(error) or "Out of memory.", StorageError.exit_code
    except (click.Abort, KeyboardInterrupt, _Terminated) as error:
        code = 128 + (signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT)
        resumable = arguments[:1] in (["export"], ["apply"], ["compat"])
        kind, message = "Interrupted", "Interrupted." + (" The same command resumes." if resumable else "")
    message = without_secrets(message)
    if "--json" in arguments:
        with suppress(StorageError):  # The first failure says more.
            print_json(error_json(kind, message, code), ok=False)
    say(f"error: {message}")
    return code

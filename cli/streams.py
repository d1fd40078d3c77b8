"""The standard streams, which may be closed, full, or in an encoding that lacks what a model says."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

import click

from ..common.errors import InputError, StorageError


def prepare_streams() -> None:
    """A closed stream is taken as an empty one, and a character that a stream cannot hold is spelt out."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115  (it lasts as long as the process)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def input_lines() -> Iterator[str]:
    """A terminal types in its own encoding. What is piped in is read as a file is, whatever the locale."""
    stream = sys.stdin
    if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.BufferedReader) and not stream.isatty():
        stream.reconfigure(encoding=json.detect_encoding(stream.buffer.peek(4)), newline=None)
    try:
        yield from iter(stream.readline, "")
    except UnicodeDecodeError:
        raise InputError("The standard input is not UTF-8 text. Convert it first.") from None


def write_result(text: str) -> None:
    try:
        click.echo(text, nl=False)
    except OSError as error:
        raise StorageError(f"Cannot write the result to the standard output: {error.strerror}.") from None


def write_message(text: str) -> None:
    """A job does not fail because nobody listens to its progress."""
    with suppress(OSError):
        click.echo(text, nl=False, err=True)


def drop_unwritable() -> None:
    """Python would try again at its exit, and report that as an exception."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())

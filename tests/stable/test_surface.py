"""The documented surface keeps working. A release may add lines to surface.txt.

It changes or removes one only where users gain by it, with the upgrade step in CHANGELOG.md.
"""

import inspect
import json
import operator
from pathlib import Path

import click

import weightcast
from support.cli import run
from support.models import tiny
from weightcast.cli import cli

PINNED = Path(__file__).with_name("surface.txt")
OUTPUTS = {"trtllm": "ranks", "opennmt": "model.pt", "yalm": "model.yalm", "onnx": "onnx", "hf": "hf"}
OUTPUTS |= {"gguf": "model.gguf"}
DATA = (
    "inspect.dtypes",
    "inspect.parts",
)
"""Objects whose keys are data."""


def api():
    for name in weightcast.__all__:
        value = getattr(weightcast, name)
        if inspect.isfunction(value):
            for position, parameter in enumerate(inspect.signature(value).parameters.values()):
                place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
                yield f"api {name}({parameter.replace(annotation=parameter.empty)}){place}"
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"api {name}({value.__base__.__name__}) exits with {value.exit_code}"
        else:
            yield f"api {name}"
    model = weightcast.load(tiny().path)
    methods = (f"tokenizer.{name}" for name in ("encode", "decode", "tokens", "backend"))
    for name in ("layout", "family", "parameters", "warnings", *methods):
        operator.attrgetter(name)(model)
        yield f"api Model.{name}"


def flags(command, path):
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from flags(command.get_command(context, name), f"{path} {name}")
    arguments = [parameter.name.upper() for parameter in command.params if isinstance(parameter, click.Argument)]
    yield " ".join([path, *arguments])
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            yield from (f"{path} {name}{'' if option.is_flag else ' VALUE'}" for name in option.opts)


def keys(value, path):
    if isinstance(value, dict) and path not in DATA:
        for key, item in value.items():
            yield f"json {path}.{key}"
            yield from keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")


def results(folder):
    source = tiny().path
    for target, name in OUTPUTS.items():
        report = run("export", target, source, folder / name, "--tokenizer", source, "--json").json
        yield f"export.{target}.options", report.pop("options")
        yield "export", report
    weightcast.export(source, folder / "verified", "hf", max_kl=1, verify_text=["The quick brown fox."])
    yield "manifest.verification", json.loads((folder / "verified" / "weightcast.json").read_text())["verification"]
    yield "manifest", json.loads((folder / "hf" / "weightcast.json").read_text())
    yield "inspect", run("inspect", source, "--json").json
    yield "plan", run("plan", source, "--gpus", "H100", "--json").json
    yield "verify", run("verify", folder / "ranks", "--json").json
    yield "compare", run("compare", source, folder / "ranks", "--json").json
    yield "run", run("run", folder / "model.yalm", "--prompt", "The", "--max-tokens", 2, "--json").json
    (folder / "text").write_text("The quick brown fox jumps over the lazy dog.")
    yield "run", run("run", folder / "model.yalm", "--perplexity", folder / "text", "--json").json
    yield "build", run("build", folder / "ranks", folder / "engine", "--dry-run", "--json").json
    (folder / "recipe.toml").write_text('source = "hf"\n[[export]]\ntarget = "hf"\nout = "again"\n')
    yield "apply", run("apply", folder / "recipe.toml", "--json").json
    yield "error", run("inspect", folder / "missing.pt", "--json").json


def test_the_surface_is_the_pinned_one(tmp_path):
    found = {
        *api(),
        *flags(cli, "weightcast"),
        *(key for path, value in results(tmp_path) for key in keys(value, path)),
    }
    (tmp_path / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(found)))
    pinned = set(PINNED.read_text().splitlines())
    assert not pinned - found, "These are public. A break needs a gain, and an upgrade step in CHANGELOG.md."
    assert not found - pinned, f"If these are meant to be public, pin them: see {tmp_path / 'surface.txt'}."

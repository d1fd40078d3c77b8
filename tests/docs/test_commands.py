"""Every command and Python example in the manual runs.

Each page's `sh` and `python` blocks run in order, in a folder of their own that starts with a tiny Llama in `my-model`
and a PEFT adapter for it in `my-adapter`. A block that needs more stands under `<!-- not run: why -->`, and its
weightcast commands are still parsed. A block under `<!-- file: NAME -->` is saved under that name.
"""

import copy
import io
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import pytest

from oracles import llama_cpp, ollama
from support.cli import run
from support.models import tiny
from weightcast.cli import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|file): ([^\n]+?) -->\n+)?```(\w*)\n(.*?)```", re.DOTALL)
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def starting_folder(tmp_path_factory):
    from peft import LoraConfig, get_peft_model

    folder = tmp_path_factory.mktemp("manual")
    sizes = {"intermediate_size": 256, "num_key_value_heads": 4}  # Whole tiles of TensorRT-LLM's int4.
    shutil.copytree(tiny(dtype="bfloat16", **sizes).path, folder / "my-model")
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(copy.deepcopy(tiny(**sizes).module), lora).save_pretrained(folder / "my-adapter")
    return folder


@pytest.fixture
def engines(page, monkeypatch):
    """A page whose commands use Ollama gets its server, and its programs and llama.cpp's."""
    if "\nollama create " not in page.read_text(encoding="utf-8"):
        yield
        return
    with ollama.serving() as server:
        folders = [str(ollama.PROGRAM.parent), os.environ["PATH"], os.path.dirname(llama_cpp.program("llama-cli"))]
        for name, value in (server.environment | {"PATH": os.pathsep.join(folders)}).items():
            monkeypatch.setenv(name, value)
        yield


def lines_of(block):
    return [line for line in block.replace("\\\n", " ").splitlines() if shlex.split(line, comments=True)]


def own_arguments(line):
    """The arguments of a line that is one plain weightcast command, else None."""
    words = shlex.split(line, comments=True)
    return words[1:] if words[0] == "weightcast" and not {"|", "&&", ">", "<", ";"} & set(words) else None


def parse(arguments):
    command, context = cli, click.Context(cli)
    while isinstance(command, click.Group):
        name, command, arguments = command.resolve_command(context, arguments)
    try:
        command.make_context(name, arguments)
    except click.BadParameter as error:  # The files that it names need not exist.
        assert not isinstance(error, click.MissingParameter)


@pages
def test_the_commands_run(page, starting_folder, engines, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(starting_folder, tmp_path / "work"))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    names = {}
    for marker, note, language, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        if marker == "file":
            Path(note).write_text(block, encoding="utf-8")
        elif language == "python":
            code = compile(block, page.name, "exec")
            if not marker:
                exec(code, names)
        elif language in ("sh", "bash"):
            for line in lines_of(block):
                arguments = own_arguments(line)
                if arguments and marker:
                    parse(arguments)
                elif arguments:
                    result = run(*arguments)
                    assert result.code == 0, f"{line}\n{result.err}"
                elif not marker:
                    subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True)
    shutil.rmtree(tmp_path / "work")


@pages
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text(encoding="utf-8"))):
        assert (page.parent / target).exists(), target

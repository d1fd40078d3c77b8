"""The exporter's Dockerfile, replayed without Docker: its paths move below a temporary root, and this machine's Python
and compiler stand in for the base images."""

import json
import os
import re
import shlex
import shutil
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import weightcast
from support.sources import files_of, payload, plain_llama
from support.tools import ROOT


def is_ignored(name):
    """As Docker reads .dockerignore: a rule matches a path or a folder above it, and the last match decides."""
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line and not line.startswith("#")]
    for rule in reversed(rules):
        pattern = re.escape(rule.removeprefix("!")).replace(r"\*\*/", "(.*/)?").replace(r"\*", "[^/]*")
        if re.fullmatch(f"{pattern}(/.*)?", name):
            return not rule.startswith("!")
    return False


def build_context():
    """The files that Docker gets. A folder that is ignored is not entered, as by its classic builder."""
    for folder, folders, files in os.walk(ROOT):
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(ROOT).parts)
        folders[:] = [name for name in folders if not is_ignored(prefix + name)]
        yield from (prefix + name for name in files if not is_ignored(prefix + name))


class Image:
    def __init__(self, root):
        self.root, self.user = root, {}
        self.environment = {"PATH": os.defpath}

    def replay(self, dockerfile):
        text = re.sub(r"^#.*\n|\\\n", "", dockerfile, flags=re.MULTILINE)
        text = re.sub(r'(?<=[ "=])/(?=src|opt|tmp|data)', f"{self.root}/", text)
        for instruction, _, rest in (line.partition(" ") for line in text.splitlines() if line):
            getattr(self, instruction.lower() + "_")(rest)

    def from_(self, rest):
        """A later stage has nothing of an earlier one but what it copies."""
        self.arguments = {}
        for name in set(os.listdir(self.root)) - {"build"}:
            (self.root / "build").mkdir(exist_ok=True)
            (self.root / name).rename(self.root / "build" / name)

    def arg_(self, rest):
        self.arguments.update([rest.split("=")])

    def copy_(self, rest):
        *stage, source, target = rest.split()
        if stage:
            shutil.copytree(self.root / "build" / Path(source).relative_to(self.root), target, symlinks=True)
            shutil.rmtree(self.root / "build")
            return
        for name in build_context():
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path(target, name))

    def run_(self, rest):
        programs = f'python() {{ {public_python()} "$@"; }}; pip() {{ {shlex.quote(sys.executable)} -m pip "$@"; }}'
        subprocess.run(["sh", "-c", f"{programs}; {rest}"], cwd=self.root, env=os.environ | self.arguments, check=True)

    def env_(self, rest):
        self.environment |= dict(pair.split("=") for pair in string.Template(rest).substitute(self.environment).split())

    def user_(self, rest):
        user, group = map(int, rest.split(":"))
        self.user = {"user": user, "group": group, "extra_groups": []}

    def workdir_(self, rest):
        self.workdir = Path(rest)
        self.workdir.mkdir()

    def entrypoint_(self, rest):
        self.entrypoint = json.loads(rest)

    def cmd_(self, rest):
        self.command = json.loads(rest)

    def run(self, *command, entrypoint=None):
        """Only root can become the image's user. Anyone else is unprivileged already."""
        command = [*(entrypoint or self.entrypoint), *map(str, command or self.command)]
        user = self.user if os.geteuid() == 0 else {}
        return subprocess.run(command, cwd=self.workdir, env=self.environment, capture_output=True, text=True, **user)


def public_python():
    """One that the image's user may run, which one below root's home folder is not."""
    ours = Path(sys.executable).resolve()
    private = os.geteuid() == 0 and not all(folder.stat().st_mode & 0o001 for folder in ours.parents)
    return shlex.quote(shutil.which("python3", path=os.defpath) if private else str(ours))


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory() as folder:
        built = Image(Path(folder))
        built.replay((ROOT / "docker" / "Dockerfile").read_text())
        built.cache_mode = Path(built.environment["HF_HOME"]).stat().st_mode & 0o7777
        plain_llama(built.workdir / "model")
        (built.workdir / "out").mkdir()
        subprocess.run(["chmod", "-R", "a-w,a+rX", folder], check=True)
        (built.workdir / "out").chmod(0o777)  # A mounted volume: the one place that may be written to.
        yield built


def test_docker_gets_a_new_folder_of_the_package_but_no_models_or_leftovers():
    assert not any(map(is_ignored, ["new", "new/__init__.py", "new/native/fast.c", "LICENSE"]))
    assert all(map(is_ignored, ["model/model.safetensors", ".venv/a.py", "build/lib/a.py", "out/a.py", "app/a.so"]))


def test_the_image_is_small_and_not_root(image):
    assert image.user["user"] != 0 and image.run("-u", entrypoint=["id"]).stdout != "0\n"
    packages = {path.name for path in image.root.glob("opt/weightcast/lib/*/site-packages/*")}
    assert "boto3" in packages and not packages & {"torch", "nvidia", "transformers", "pip"}
    assert sum(path.lstat().st_size for path in image.root.rglob("*")) < 250e6
    assert "export" in image.run().stdout


def test_a_volume_mounted_on_the_hub_cache_is_open_to_the_user(image):
    assert image.cache_mode == 0o1777


def test_it_exports_with_a_read_only_root_and_source(image, tmp_path):
    result = image.run("export", "trtllm", "model", "out", "--tp", 2, "--verify", "--json")
    assert result.returncode == 0, result.stderr
    assert not any("C kernels" in note for note in json.loads(result.stdout)["notes"])
    weightcast.export(image.workdir / "model", tmp_path, "trtllm", tp=2)
    assert payload(files_of(image.workdir / "out")) == payload(files_of(tmp_path))


def test_an_output_on_the_read_only_root_is_one_message(image):
    result = image.run("export", "yalm", "model", "model.yalm")
    assert result.returncode == 2 and "may write to" in result.stderr and "Traceback" not in result.stderr

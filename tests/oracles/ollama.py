"""The Ollama of scripts/install-ollama: a server on loopback with a home of its own, given only local files."""

import json
import os
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

from support.tools import LOOPBACK, ROOT, free_ports

PROGRAM = ROOT / ".tools" / "ollama" / "bin" / "ollama"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class OllamaError(Exception):
    pass


class Ollama:
    def __init__(self, home):
        self.address = f"{LOOPBACK}:{free_ports(1)[0]}"
        self.environment = {
            "PATH": os.defpath,
            "HOME": home,
            "OLLAMA_HOST": self.address,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
            "OLLAMA_CONTEXT_LENGTH": "4096",
            "OMP_WAIT_POLICY": "passive",  # Threads that spin are slow on a busy machine.
        }

    def ask(self, route, **request):
        data = json.dumps(request).encode() if request else None
        try:
            with _DIRECT.open(f"http://{self.address}/api/{route}", data, timeout=120) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OllamaError(error.read().decode()) from None

    def command(self, *arguments):
        done = subprocess.run([PROGRAM, *arguments], env=self.environment, capture_output=True, text=True, input="")
        if done.returncode:
            raise OllamaError(done.stderr)
        return done.stdout

    def create(self, modelfile, name="tested"):
        self.command("create", name, "--file", modelfile)
        return name

    def _run(self, route, model, **request):
        options = {"num_predict": 1, "num_thread": 1, "temperature": 0} | request.pop("options", {})
        return self.ask(route, model=model, stream=False, options=options, **request)

    def prompt(self, model, messages, **request):
        """The text that a chat gives to the tokenizer."""
        reply = self._run("chat", model, messages=messages, _debug_render_only=True, truncate=False, **request)
        return reply["_debug_info"]["rendered_template"]

    def chat(self, model, messages, **request):
        return self._run("chat", model, messages=messages, logprobs=True, top_logprobs=20, **request)

    def generate(self, model, text, **request):
        return self._run("generate", model, prompt=text, raw=True, logprobs=True, top_logprobs=20, **request)


@contextmanager
def serving():
    if not PROGRAM.exists():
        raise RuntimeError("Ollama is missing. Run scripts/install-ollama.")
    with tempfile.TemporaryDirectory() as home, open(f"{home}/log", "w+") as log:
        ollama = Ollama(home)
        ollama.log = log.name
        server = subprocess.Popen([PROGRAM, "serve"], env=ollama.environment, stdout=log, stderr=log)
        try:
            _wait_for(ollama, server)
            yield ollama
        finally:
            server.terminate()
            server.wait()


def _wait_for(ollama, server):
    while server.poll() is None:
        try:
            return ollama.ask("version")
        except OSError:
            time.sleep(0.05)
    raise OllamaError(f"It ended with {server.returncode}.")

"""transformers with compressed-tensors and bitsandbytes installed, in a process of its own.

transformers looks for those packages only once, and the other tests need it not to find them.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

from .workers import RejectedError as RejectedError
from .workers import ask

_TESTS = Path(__file__).parents[1]
_PACKAGES = ("compressed_tensors", "loguru", "bitsandbytes")


def logits(folder, ids, dtype="float32"):
    """Every tensor of the folder must be used, and every parameter filled."""
    return call(__name__, "_logits", str(folder), list(ids), dtype)


def call(module, function, *arguments):
    """Call a function of a module of the tests in that process."""
    return ask(_worker(), module, function, arguments)


@functools.cache
def _worker():
    from support.tools import lasting_folder

    links = lasting_folder()  # The other packages there cannot be imported without a GPU.
    for package in (_TESTS.parent / ".tools" / "quantizers").iterdir():
        if package.name.startswith(_PACKAGES):
            (links / package.name).symlink_to(package)
    path = os.pathsep.join([str(_TESTS), str(links)])
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    worker = subprocess.Popen(
        [sys.executable, "-m", __name__], env=environment, cwd=_TESTS, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    atexit.register(worker.communicate)
    return worker


def _logits(folder, ids, dtype):
    import torch
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    kind = getattr(transformers, name, transformers.AutoModelForCausalLM)  # It spells K-EXAONE's class otherwise.
    model, found = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    unused = [key for key in found["unexpected_keys"] if ".experts." not in key or ".input_" not in key]
    assert not found["missing_keys"] and not unused, found
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0].float().numpy()


def _serve():
    import importlib

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        module, function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = True, getattr(importlib.import_module(module), function)(*arguments)
        except Exception:
            answer = False, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()

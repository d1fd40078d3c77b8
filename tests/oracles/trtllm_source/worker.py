"""The process that holds TensorRT-LLM. It answers pickled (module, function, arguments) on its standard input."""

import importlib
import os
import pickle
import sys
import tempfile
import traceback

from . import machine


def main():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    machine.start(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # The builder leaves its timing cache where it runs.
        while sys.stdin.buffer.peek(1):
            module, function, arguments = pickle.load(sys.stdin.buffer)
            machine.LOG.clear()
            try:
                answer = True, getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
            except (Exception, SystemExit):
                answer = False, traceback.format_exc()
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    main()

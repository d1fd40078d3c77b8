"""Runs in vLLM's environment. It imports vLLM once, and forks for each model, as a process can hold only one engine."""

import gc
import os
import pickle
import sys
import traceback


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    from . import engine

    gc.freeze()  # vLLM collects garbage often, and that would copy every page into each fork.
    while sys.stdin.buffer.peek(1):
        _, function, arguments = pickle.load(sys.stdin.buffer)
        if (child := os.fork()) == 0:
            try:
                answer = True, getattr(engine, function)(*arguments)
            except BaseException:
                answer = False, traceback.format_exc()
            _send(answer, answers)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            _send((False, f"vLLM crashed with the status {status}."), answers)


def _send(answer, answers):
    pickle.dump(answer, answers)
    answers.flush()

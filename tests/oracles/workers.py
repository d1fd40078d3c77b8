"""Calling into an oracle that needs a process of its own."""

import pickle


class RejectedError(Exception):
    """The oracle did not take what it was given. The message is its traceback."""


def ask(worker, module, function, arguments):
    """The worker reads a pickled call from its input, and answers (whether it succeeded, the result or a traceback)."""
    pickle.dump((module, function, arguments), worker.stdin)
    worker.stdin.flush()
    succeeded, answer = pickle.load(worker.stdout)
    if not succeeded:
        raise RejectedError(answer)
    return answer

"""The real `trtllm-build`."""

import sys
from unittest import mock

from tensorrt_llm.commands import build as command

from .machine import LOG, use_gpu
from .network import ENGINES

_FAULTS = ("Provided but not required", "Parameter was initialized as")
"""The loader only warns of an unused tensor, or of one in another dtype."""


def build(words, sm, tolerated):
    assert words[0] == "trtllm-build"
    ENGINES.clear()
    use_gpu(sm)
    with mock.patch.object(sys, "argv", words):
        command.main()
    faults = [line for line in LOG if line.startswith(_FAULTS) and not any(each in line for each in tolerated)]
    assert not faults, faults
    return list(LOG)

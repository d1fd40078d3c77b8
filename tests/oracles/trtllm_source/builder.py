"""The real `trtllm-build`."""

import sys
from contextlib import ExitStack
from unittest import mock

from tensorrt_llm._utils import get_sm_version
from tensorrt_llm.commands import build as command
from tensorrt_llm.layers import attention

from .machine import GPU, LOG
from .network import ENGINES

_FAULTS = ("Provided but not required", "Parameter was initialized as")
"""The loader only warns of an unused tensor, or of one in another dtype."""


def _mended_deepseek():
    """Its class passes the plugin a parameter that no longer exists, in place of the one that it loads."""
    plugin = attention.gpt_attention

    def call(fused_q_proj=None, **arguments):
        return plugin(k_b_proj_trans=fused_q_proj, **arguments)

    renamed = property(lambda self: self.k_b_proj_trans)
    patches = ExitStack()
    patches.enter_context(mock.patch.object(attention.DeepseekV2Attention, "fused_q_proj", renamed, create=True))
    patches.enter_context(mock.patch.object(attention, "gpt_attention", call))
    return patches


def build(words, sm, tolerated, mend_deepseek):
    assert words[0] == "trtllm-build"
    ENGINES.clear()
    GPU.major, GPU.minor = divmod(sm, 10)
    get_sm_version.cache_clear()
    with mock.patch.object(sys, "argv", words), _mended_deepseek() if mend_deepseek else ExitStack():
        command.main()
    faults = [line for line in LOG if line.startswith(_FAULTS) and not any(each in line for each in tolerated)]
    assert not faults, faults
    return list(LOG)

"""vLLM's engine, from the arguments of `vllm serve`."""

import numpy as np
import vllm.model_executor.models.llama
import vllm.v1.engine.llm_engine
import vllm.v1.worker.cpu_model_runner
import vllm.v1.worker.cpu_worker
from vllm import EngineArgs, SamplingParams
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from . import stand_ins

stand_ins.install()
registry._run_in_subprocess = lambda function: function()  # It would import vLLM again for each class of model.
_PARSER = make_arg_parser(FlexibleArgumentParser())


def compute(arguments, ids):
    options = _PARSER.parse_args([*arguments, "--max-logprobs", "-1"])
    validate_parsed_serve_args(options)
    options.model = options.model_tag
    engine = vllm.LLMEngine.from_engine_args(EngineArgs.from_cli_args(options))
    stand_ins.FILLS.clear()  # Of its warm-up.
    sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=-1, logprobs=-1, detokenize=False)
    engine.add_request("only", {"prompt_token_ids": ids}, sampling)
    while engine.has_unfinished_requests():
        replies = engine.step()
    rows = [*replies[0].prompt_logprobs[1:], *replies[0].outputs[0].logprobs]
    log_probabilities = np.array([[row[token].logprob for token in range(len(row))] for row in rows])
    return log_probabilities, list(stand_ins.FILLS.values())

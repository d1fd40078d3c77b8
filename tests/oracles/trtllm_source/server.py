"""The real `trtllm-serve`, up to the compiled executor. It opens no port."""

from pathlib import Path
from unittest import mock

from tensorrt_llm.commands import serve as command
from tensorrt_llm.executor import GenerationExecutor
from tensorrt_llm.llmapi import llm as api
from tensorrt_llm.llmapi.llm_args import PybindMirror, TorchLlmArgs
from tensorrt_llm.sampling_params import SamplingParams


def serve(words):
    assert words[0] == "trtllm-serve"
    with mock.patch.object(command, "launch_server") as launch:
        command.serve.main(words[1:], standalone_mode=False)
    arguments = launch.call_args.args[2]
    if arguments["backend"] == "pytorch":
        del arguments["build_config"]
        return _settings(TorchLlmArgs.from_kwargs(**arguments))
    del arguments["backend"]
    with (
        mock.patch.object(GenerationExecutor, "create"),
        mock.patch.object(api, "MpiPoolSession"),
        mock.patch.object(api, "get_device_count", lambda: 64),
        mock.patch.object(api, "external_mpi_comm_available"),
        mock.patch.object(PybindMirror, "maybe_to_pybind"),
        command.LLM(**arguments) as llm,
    ):
        with mock.patch.object(command.OpenAIServer, "register_routes"):
            server = command.OpenAIServer(llm, arguments["model"], None, None, None)
        sampling = SamplingParams()._setup(llm.tokenizer, llm._hf_model_config, llm._generation_config)
        built = llm.args.build_config
        # The compiled executor throws here, and cuts prompts at the smaller number of tokens.
        assert llm.args.max_batch_size <= built.max_batch_size, "The batch size exceeds the engine's."
        return _settings(llm.args) | {
            "longest_prompt": min(built.max_seq_len - 1, built.max_num_tokens, llm.args.max_num_tokens),
            "model_type": server.model_config.model_type,
            "stop_ids": [sampling.end_id, *(sampling.stop_token_ids or ())],
            "tokenizer": llm.tokenizer.tokenizer.name_or_path,
        }


def _settings(arguments):
    assert Path(arguments.model).is_dir()
    return {
        "ranks": arguments.parallel_config.world_size,
        "max_batch_size": arguments.max_batch_size,
        "reuses_blocks": arguments.kv_cache_config.enable_block_reuse,
        "windows": arguments.kv_cache_config.max_attention_window or [],
    }

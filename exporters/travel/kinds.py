"""What a file beside a model is, as far as its name tells."""

from __future__ import annotations

import re

_LICENCE = re.compile(
    r"([\w.-]*[_.-])?(licen[cs]es?|notices?|copying|copyright|use[_-]policy|terms([_-]of[_-]use)?)([_.-][\w.-]*)?",
    re.IGNORECASE,
)
_NOT_PROSE = (".py", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".parquet", ".key", ".safetensors", ".bin", ".pt")
_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|tekken|chat_template)\.json"
    r"|((entity_|target_)?vocab(-src|-tgt)?|emoji|byte_maps|normalizer|word_(shape|pronunciation))\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|[^/]*\.(spm|tiktoken)"
    r"|(tokenizer|spiece|tiktoken|sentencepiece(\.bpe)?|spm(_char)?)\.model(\.v\d\w*)?"
    r"|chat_template\.jinja|additional_chat_templates/[^/]*\.jinja"
)
_DECLARATION = r"(hf_quant|quant|quantize|quantization)_config\.json|quant_cfg\.json"
_LOADED = re.compile(
    # transformers
    r"(generation|(video_)?preprocessor|processor|audio_tokenizer)_config\.json|custom_generate/generate\.py"
    r"|speaker_embeddings_path\.json|spk_dict\.pt"
    # TensorRT-LLM and vLLM
    rf"|sparse_attention_config\.json|{_DECLARATION}"
    # sentence-transformers and FlagEmbedding
    r"|modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json|(colbert|sparse)_linear\.pt"
    # Heads and projectors that are stored apart, and vLLM's parser plug-ins and templates
    r"|(medusa_lm_head|mm_projector|value_head)\.(pt|bin)|\w*(tool|reasoning)\w*_parser\w*\.py|[^/]*\.jinja"
)
_PART_FOLDER = re.compile(r"\w*(tokenizer|processor|feature_extractor|codec)\w*")
_WEIGHTS = r"(model|pytorch_model|adapter_model|rank\d+)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_OF_A_PART = re.compile(
    r"(router_)?config\.json|whitespacetokenizer_config\.json"
    r"|(model|pytorch_model|diffusion_pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_OF_TRAINING = re.compile(
    r".*\.(md|rst|ipynb|log|jsonl|parquet|arrow|sh|pyc|lock|tmp|part|incomplete)|events\.out\..*|zero_to_fp32\.py"
    r"|((sft_|training_)?args|trainer_state|\w+_results|adapter_config|mlx_lora_config)\.(json|ya?ml|bin)"
    r"|(optimizer|scheduler|scaler|rng_state|random_states)(_.*)?\.(pt|pth|bin|pkl|safetensors)"
    r"|(adapter_model|adapters|\d+_adapters)\.\w+|.*(rank_?\d+|(model|optim)_states).*\.(pt|bin|safetensors)"
    r"|checkpoint-\d+|global_step_?\d+|runs|wandb",
    re.IGNORECASE,
)
_OTHER_COPY = re.compile(rf"{_WEIGHTS}|(consolidated|pytorch_model)[._-].*|model\.(fp16|bf16|fp32)\..*")


def is_licence(name: str) -> bool:
    return _LICENCE.fullmatch(name.replace(" ", "_")) is not None and not name.endswith(_NOT_PROSE)


def is_tokenizer_file(path: str) -> bool:
    return _TOKENIZER.fullmatch(path) is not None


def declares_quantization(path: str) -> bool:
    return re.fullmatch(_DECLARATION, path) is not None


def is_loaded(path: str) -> bool:
    """Whether a consumer of a Hugging Face folder opens this file by its name, if it is there."""
    folder, _, rest = path.partition("/")
    if rest and _PART_FOLDER.fullmatch(folder):
        return is_of_a_part(rest) or is_tokenizer_file(path)
    return is_tokenizer_file(path) or _LOADED.fullmatch(path) is not None


def is_of_a_part(path: str) -> bool:
    """The same for a subfolder that is loaded as a model of its own, such as a pooling layer or a speech codec."""
    return is_loaded(path) or _OF_A_PART.fullmatch(path.rpartition("/")[2]) is not None


def is_of_training(path: str) -> bool:
    """A trainer's state, its data, or a document. No consumer needs one, even if a config mentions it."""
    return any(_OF_TRAINING.fullmatch(name) for name in path.split("/"))


def is_other_copy(path: str) -> bool:
    """Whether it is named as the model's own weights are, in any format."""
    return "/" not in path and _OTHER_COPY.fullmatch(path) is not None


def is_loaded_as_weights(path: str) -> bool:
    return re.fullmatch(rf"{_WEIGHTS}|adapter_config\.json", path) is not None

"""The classes that TensorRT-LLM's PyTorch backend lists for text generation, in its supported-models.md of 1.3."""

_CAUSAL = (
    *("Afmoe", "Cohere2", "DeciLM", "DeepseekV3", "DeepseekV32", "DeepseekV4", "Exaone4", "ExaoneMoE", "Gemma3"),
    *("Glm4Moe", "GlmMoeDsa", "GptOss", "Laguna", "Llama", "MiniMaxM2", "Mistral", "Mixtral", "Nemotron", "NemotronH"),
    *("NemotronNAS", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3Next", "Qwen3_5Moe"),
)
_CONDITIONAL = ("Gemma4", "Gemma4Unified", "KimiK25", "Llama4", "MiniMaxM3Sparse", "Mllama", "Step3p7")
LISTED = frozenset(
    {*(f"{each}ForCausalLM" for each in _CAUSAL), *(f"{each}ForConditionalGeneration" for each in _CONDITIONAL)}
)

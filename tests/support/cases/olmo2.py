from ..sizes import LLAMA

CASES = {"olmo2": ("olmo2", LLAMA), "olmo2-biases": ("olmo2", LLAMA | {"attention_bias": True})}

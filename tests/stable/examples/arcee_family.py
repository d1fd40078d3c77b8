from weightcast.families import Family, llama
from weightcast.families.rules import flag

ARCEE = Family(
    model_type="arcee",
    architecture="ArceeForCausalLM",
    defaults=llama.DEFAULTS
    | {"hidden_size": 2560, "intermediate_size": 18432, "max_position_embeddings": 4096}
    | {"hidden_act": "relu2", "rms_norm_eps": 1e-5},
    rules=(*llama.DECODER, *llama.ATTENTION_BIAS, *flag("mlp_bias", "mlp.bias")),
    namings=[llama.NAMES],
    fixed={"mlp.gated": False},
)

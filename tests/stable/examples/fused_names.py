from weightcast.families import llama
from weightcast.families.naming import QKV

NAMES = llama.NAMES.having({"attn.o": "self_attn.dense", **dict.fromkeys(QKV, "self_attn.qkv_proj")})

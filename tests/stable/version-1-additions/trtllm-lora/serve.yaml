lora_config:
  lora_target_modules:
  - attn_q
  - attn_k
  - attn_v
  max_lora_rank: 2

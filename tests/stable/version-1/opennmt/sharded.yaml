# For onmt_translate, run in this folder. Flags override these values.
model: "./sharded.pt"
transforms: ["onmt_tokenize"]
src_subword_type: "bpe"
tgt_subword_type: "bpe"
src_subword_model: "./sharded.bpe.model"
tgt_subword_model: "./sharded.bpe.model"
src_onmttok_kwargs: "{'mode': 'none'}"
tgt_onmttok_kwargs: "{'mode': 'none'}"
gpt2_pretok: true
beam_size: 1
max_length: 64
batch_type: "sents"
batch_size: 1
precision: "fp32"
self_attn_type: "scaled-dot"

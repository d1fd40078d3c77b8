"""How far Ollama's log-probabilities are from those of transformers."""

import re

import numpy as np
from tokenizers import Tokenizer

TEXT = "x7+b-3*q/9=k.4,z;1:w!8?j(5)v[2]m%6&t#0@y$c^d~e|f<g>h"
"""Each of its characters is a token, however it is split."""
TOLERANCE = 0.05
"""Ollama keeps keys and values in fp16."""
_IS_SHOWN = re.compile(r"[ -;=-~]+")
"""Ollama holds back half a letter, and what may start a stop string."""


def error_in(ollama, modelfile, source, most_tokens=None):
    """The largest among the 20 likeliest log-probabilities, after as much of the text as Ollama gives them for."""
    tokenizer = Tokenizer.from_file(str(source.path / "tokenizer.json"))
    ids = tokenizer.encode(TEXT).ids[:most_tokens]
    logits = source.logits(ids).astype(np.float64)
    likeliest = [tokenizer.decode([id]) for id in logits.argmax(1)]
    last = max(index for index, text in enumerate(likeliest) if _IS_SHOWN.fullmatch(text))
    reply = ollama.generate(ollama.create(modelfile), TEXT[: last + 1])
    assert reply["prompt_eval_count"] == last + 1
    truth = np.sort(logits[last] - np.log(np.exp(logits[last]).sum()))[::-1][:20]
    return np.abs([entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]] - truth).max()

"""Small random canonical models, for features that no family has and for sizes that fit no vector."""

import functools
from dataclasses import replace

import numpy as np

from weightcast.canonical.config import Config
from weightcast.canonical.generation import Generation
from weightcast.canonical.model import DecoderModel
from weightcast.canonical.parts import rope
from weightcast.canonical.parts.attention import Attention
from weightcast.canonical.parts.embedding import Embedding, LmHead
from weightcast.canonical.parts.experts import Experts, Router
from weightcast.canonical.parts.mlp import Mlp
from weightcast.canonical.parts.norm import Norm
from weightcast.canonical.parts.wiring import Wiring
from weightcast.readers.tokenizers import find_tokenizer
from weightcast.storage.resolve import locate
from weightcast.tensors.compose import from_array

from .models import VOCAB, write_tokenizer
from .tools import lasting_folder

ATTENTION = Attention(6, 2, 10, rope.Rope(500.0, 10))
PRE, POST = Wiring(Norm()), Wiring(Norm(), "post")
PARALLEL = Wiring(Norm("layer", offset=True, bias=True), "parallel", output_norms=True)
PLAIN = Config(21, 200, Embedding(VOCAB), (PRE.layer(ATTENTION, Mlp(67)),), PRE.norm, LmHead())


def layer(mlp, scaling=None, wiring=PRE, **attention):
    return wiring.layer(replace(ATTENTION, **{"rope": rope.Rope(500.0, 8, scaling)} | attention), mlp)


CONFIGS = {
    "plain": PLAIN,
    "parallel": replace(
        PLAIN,
        embedding=Embedding(VOCAB, scale=1.7),
        layers=(
            layer(
                Experts(Mlp(9, "relu2", bias=True), 5, 2, Router(renormalize=False)),
                wiring=PARALLEL,
                qk_norm=PARALLEL.norm,
                qkv_clip=0.9,
                window=30,
            ),
            layer(Mlp(17, "quick-gelu", False), rope.YarnScaling(4.0, 16, 1.2, truncate=False), PARALLEL, soft_cap=2.0),
            layer(
                Mlp(8, "gelu-tanh"), rope.Llama3Scaling(8.0, 32), PARALLEL, heads=3, kv_heads=3, scale=0.5, window=70
            ),
        ),
        final_norm=PARALLEL.norm,
        head=LmHead(tied=True, bias=True, soft_cap=4.0),
    ),
    "post": replace(
        PLAIN,
        embedding=Embedding(VOCAB, projected_from=13, learned_positions=True),
        layers=(
            layer(Mlp(7, "gelu-erf", gated=False, bias=True), wiring=POST, rope=None, qkv_bias=True, out_bias=True),
            layer(
                Experts(Mlp(5, "relu", gated=False), 3, 3),
                rope.LongRopeScaling((1, 2, 3, 4), (5, 6, 7, 8), 64, 1.1),
                POST,
            ),
        ),
        final_norm=None,
    ),
}
"""Together they have every feature of version 1 of the extended .yalm."""


def random_model(config=PLAIN, **parts):
    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in config.shapes().items():
        noise = random.standard_normal(shape, np.float32)
        is_gain = name.endswith("weight") and not config.first(Norm).offset
        tensors[name] = from_array(noise / shape[1] ** 0.5 if len(shape) > 1 else noise * 0.2 + is_gain, name)
    return DecoderModel(
        tensors, "memory", config=config, **{"tokenizer": _tokenizer(), "generation": Generation(1, (2,))} | parts
    )


def model_for(tokenizer_file, spare_rows=3):
    """By default with a few more embedding rows than tokens."""
    tokenizer = find_tokenizer(locate(tokenizer_file))
    return random_model(replace(PLAIN, embedding=Embedding(tokenizer.size + spare_rows)), tokenizer=tokenizer)


@functools.cache
def _tokenizer():
    folder = lasting_folder()
    write_tokenizer(folder)
    return find_tokenizer(locate(folder))

"""Small configs that together have every feature which version 2 of the extended .yalm added, at ragged sizes."""

from dataclasses import replace

from weightcast.canonical.parts.delta_net import DeltaNet
from weightcast.canonical.parts.embedding import Embedding, LmHead
from weightcast.canonical.parts.experts import Experts, Router
from weightcast.canonical.parts.latent_attention import LatentAttention
from weightcast.canonical.parts.layer import Layer, Sublayer
from weightcast.canonical.parts.layer_inputs import LayerInputGate, LayerInputs
from weightcast.canonical.parts.mamba2 import Mamba2
from weightcast.canonical.parts.mlp import Mlp
from weightcast.canonical.parts.norm import Norm
from weightcast.canonical.parts.positions import Alibi, QueryTemperature
from weightcast.canonical.parts.rope import Llama3Scaling, Rope
from weightcast.canonical.parts.short_conv import ShortConv
from weightcast.canonical.parts.wiring import Wiring

from .models import VOCAB
from .synthetic import ATTENTION, PLAIN, PRE

BARE, BIASED, CENTERED = Norm(gain=False), Norm(bias=True), Norm("layer")
BASE = replace(PLAIN, context=1000)
LATENT = LatentAttention(3, 19, 18, 7, Rope(300.0, 4), Norm(eps=1e-3), q_rank=11, bias=True)
MAMBA = Mamba2(4, 18, 5, 2, 3, Norm(), 2, bias=True, least_step=0.3, most_step=1.5)
DELTA = DeltaNet(2, 4, 6, 17, 4, Norm())
GROUPED = Router("sigmoid", selection_bias=True, groups=3, active_groups=2, scale=1.5)
NORMED = Router(groups=2, group_score="best", bias=True, norm=Norm(), expert_scales=True, weighs_inputs=True)


def attention(**changes):
    return replace(ATTENTION, **changes)


LATER_CONFIGS = {
    "attention": replace(
        BASE,
        embedding=Embedding(VOCAB, norm=BIASED, layer_inputs=LayerInputs(3, Norm())),
        layers=(
            Wiring(CENTERED, "parallel-own-norms").layer(
                attention(rope=None, alibi=Alibi(6.0, True), window=9, sinks=True, qk_norm=BIASED, qk_norm_span="all"),
                Mlp(9, "quick-gelu", limit=0.8, up_offset=1.0),
            ),
            Wiring(Norm(), scale=0.7, layer_gain=True).layer(
                attention(rope=Rope(500.0, 8, still_pairs=1), window=5, v_from_k=True, v_norm=BARE, gated=True),
                LayerInputGate(3, "gelu-tanh"),
            ),
            PRE.layer(attention(rope=Rope(90.0, 6, Llama3Scaling(4.0, 32, 1.0, 1.0)), kv_layer=1, window=70)),
            Wiring(Norm(), "none", output_norms=True).layer(
                attention(chunk=50, temperature=QueryTemperature(0.3, 7, 1), qk_norm=Norm(), qk_norm_span="each-head"),
                LayerInputGate(3, "silu"),
            ),
        ),
        head=LmHead(tied=True, scale=0.6),
    ),
    "hybrid": replace(
        BASE,
        layers=(
            PRE.layer(LATENT, Experts(Mlp(5), 6, 3, GROUPED, Mlp(7), shared_gate=True)),
            PRE.layer(replace(LATENT, q_rank=None, bias=False), Experts(Mlp(5), 4, 2, NORMED, Mlp(7), False, Norm())),
            PRE.layer(MAMBA, Experts(Mlp(5), 4, 2, Router("sparse-mixer", False, mixer_epsilon=0.3))),
        ),
    ),
    "recurrent": replace(
        BASE,
        layers=(
            PRE.layer(DELTA, Mlp(35)),
            PRE.layer(LATENT, Experts(Mlp(19, bias=True), 2, 2)),
            PRE.layer(ATTENTION),
            Layer((Sublayer(ShortConv(3, bias=True), Norm()),)),
        ),
    ),
}

"""OpenNMT-py 3.5.1 checkpoints, with what `onmt_translate` needs to run them."""

from ..base import Exporter
from .options import OpenNmtOptions
from .plan import plan
from .verdict import FEATURES, check

EXPORTER = Exporter(
    name="opennmt",
    summary="An OpenNMT-py checkpoint, with its tokenizer model and a config for onmt_translate.",
    options=OpenNmtOptions,
    features=FEATURES,
    check=check,
    plan=plan,
    suffix=".pt",
    examples=(
        "weightcast export opennmt HuggingFaceTB/SmolLM2-135M-Instruct smol.pt",
        "weightcast export opennmt ./Mistral-7B-v0.3 mistral.pt --shards 4 --dtype fp16",
    ),
)

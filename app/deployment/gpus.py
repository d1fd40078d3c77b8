"""NVIDIA's cards, and what `--gpus` may say."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...common.errors import InputError, suggestion

GENERATIONS = {"volta": 70, "turing": 75, "ampere": 80, "ada": 89, "hopper": 90, "blackwell": 100}
CARDS = {
    "V100": (32, 70),
    "T4": (16, 75),
    "A10": (24, 86),
    "A10G": (24, 86),
    "A30": (24, 80),
    "A40": (48, 86),
    "A100": (80, 80),
    "A100-40GB": (40, 80),
    "A100-80GB": (80, 80),
    "RTX-3090": (24, 86),
    "RTX-A6000": (48, 86),
    "L4": (24, 89),
    "L20": (48, 89),
    "L40": (48, 89),
    "L40S": (48, 89),
    "RTX-4090": (24, 89),
    "RTX-6000-Ada": (48, 89),
    "H20": (96, 90),
    "H100": (80, 90),
    "H100-NVL": (94, 90),
    "H200": (141, 90),
    "GH200": (96, 90),
    "B200": (180, 100),
    "GB200": (186, 100),
    "B300": (270, 103),
    "GB300": (279, 103),
    "RTX-5090": (32, 120),
    "RTX-PRO-6000": (96, 120),
}
"""The memory in GB, and the compute capability times ten (SM)."""
MOST_GPUS = 1024
_COUNT = re.compile(r"(?:(\d{1,6})\s*[x×*]\s*)?(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_CARD = re.compile(
    rf"(\d{{1,4}}(?:\.\d+)?) ?GB[ :-]*(?:sm_?(\d{{2,3}})|({'|'.join(GENERATIONS)}))", re.IGNORECASE
)


@dataclass(frozen=True)
class Gpus:
    count: int
    name: str
    memory: int
    """Of each, in bytes. A GB on the box counts as 10**9 bytes, which cards have at the least."""
    sm: int

    @property
    def generation(self) -> str | None:
        """As the table of engines names it. None if TensorRT-LLM no longer runs on it."""
        firsts = {120: "rtx-blackwell", 100: "blackwell", 90: "hopper", 89: "ada", 80: "ampere"}
        return next((name for first, name in firsts.items() if self.sm >= first), None)

    def __str__(self) -> str:
        return f"{self.count}x{self.name}"


def parse_gpus(text: str) -> Gpus:
    """From "2xL40S", or for any other card, "2x48GB-sm89" or "2x48GB-ada"."""
    number, card = _COUNT.findall(text.strip())[0]
    count = int(number or 1)
    if not 1 <= count <= MOST_GPUS:
        raise InputError(f"--gpus {text}: the number of GPUs must be from 1 to {MOST_GPUS}.")
    if name := next((name for name in CARDS if _plain(name) == _plain(card)), None):
        gigabytes, sm = CARDS[name]
        return Gpus(count, name, gigabytes * 10**9, sm)
    if other := _OTHER_CARD.fullmatch(card):
        sm = int(other[2]) if other[2] else GENERATIONS[other[3].lower()]
        return Gpus(count, f"{other[1]}GB-sm{sm}", int(float(other[1]) * 10**9), sm)
    raise InputError(
        f"--gpus {text}: weightcast does not know that card. {suggestion(card.upper(), CARDS)} "
        "Give any other by its memory and generation, as in 2x48GB-ada or 2x48GB-sm89."
    )


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|[\s_-]", "", name.lower())

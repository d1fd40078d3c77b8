"""Activations under a calibrated scale, on both routes.

A stand-in scales them, but neither rounds nor clips them: that noise would hide a fault in a weight. A wrong scale
would then cancel out, so each records how much of its range is used.
"""

import torch

FP8, NVFP4 = 448, 448 * 6
"""The largest value under a scale of 1."""
USED = []
"""(what is scaled, its peak as a share of the largest value that its scale allows), since the last prompt began."""


def record(what, x, scale, largest=FP8):
    USED.append((what, float(x.abs().max() / (scale * largest))))


def scaled(x, scale, largest=FP8, what="activations"):
    """`x / scale` in fp32."""
    scale = torch.as_tensor(scale).float().reshape(())
    record(what, x.float(), scale, largest)
    return x.float() / scale


def used():
    return USED

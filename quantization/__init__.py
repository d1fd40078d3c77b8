"""Quantisation, apart from any model or file. docs/internals/quantization.md shows how its pieces fit."""

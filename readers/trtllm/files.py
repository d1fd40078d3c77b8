"""The names of a checkpoint's files."""

import re

RANK_FILE = re.compile(r"rank\d+\.(safetensors|engine)")

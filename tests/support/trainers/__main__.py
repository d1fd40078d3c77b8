"""`python -m support.trainers TRAINER OUT`."""

import importlib
import os
import sys
from pathlib import Path

from . import LIBRARIES

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
sys.path.append(str(LIBRARIES))

trainer, out = sys.argv[1], Path(sys.argv[2])
out.mkdir(parents=True)
importlib.import_module(f"{__package__}.{trainer}").write(out)
(out / "done").touch()

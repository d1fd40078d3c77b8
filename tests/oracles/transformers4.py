"""What transformers 4.57, in its own virtualenv, makes of some folders. It imports nothing of ours."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

PYTHON = Path(__file__).parents[2] / ".venv-modelopt" / "bin" / "python"


def logits_and_resaved_configs(folders, ids, scratch):
    """For each folder, the logits after `ids`, and the config.json that transformers 4 saves for it."""
    subprocess.run([PYTHON, "-I", __file__, json.dumps(ids), scratch, *folders], check=True, timeout=600)
    return [
        (np.load(scratch / f"{index}.npy"), (scratch / f"{index}.json").read_text()) for index in range(len(folders))
    ]


def main(ids, scratch, *folders):
    import torch
    import transformers

    assert transformers.__version__.startswith("4.57.")
    for index, folder in enumerate(folders):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), (folder, report)
        with torch.no_grad():
            np.save(f"{scratch}/{index}.npy", model(torch.tensor([json.loads(ids)])).logits[0].float().numpy())
        model.config.to_json_file(f"{scratch}/{index}.json")


if __name__ == "__main__":
    main(*sys.argv[1:])

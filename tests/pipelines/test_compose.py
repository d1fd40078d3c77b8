"""The commands of the Compose file, against the same release of the store that it names."""

import json
import subprocess
import sys

from support.cli import run
from support.tools import ROOT, tool


def test_its_services_export_and_verify_twice(proxy, small):
    command = [tool("docker-compose"), "--file", ROOT / "docker" / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env={"SOURCE": small, "TP": "2"}))["services"]
    assert services["store"]["image"].partition(":")[2] in subprocess.check_output([tool("weed"), "version"], text=True)
    for _ in range(2):
        subprocess.run([sys.executable, *services["bucket"]["entrypoint"][1:]], check=True)
        for name in ("export", "verify"):
            result = run(*services[name]["command"])
            assert result.code == 0, result.err

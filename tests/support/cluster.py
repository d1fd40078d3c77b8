"""A Ray cluster on loopback, in a process of its own, which runs until its standard input closes."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager

RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Use 127.0.0.1, and do not look for the machine's outer address.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@contextmanager
def ray_cluster(environment):
    """Lend the cluster's address. Its workers have `environment`."""
    for _ in range(3):  # Ray gives its agents 15 seconds to start, which a busy machine may exceed.
        with (
            tempfile.TemporaryDirectory(prefix="ray") as folder,
            subprocess.Popen(
                [sys.executable, "-m", __name__, folder],
                cwd=os.path.dirname(os.path.dirname(__file__)),
                env=os.environ | environment | RAY_SETTINGS,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            ) as head,
        ):
            if address := head.stdout.readline().strip():
                yield address
                return
    raise RuntimeError("Ray did not start.")


def _serve(folder):
    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage statistics off, that process asks the clouds' metadata services where it runs.
    assert Node.start_api_server
    Node.start_api_server = lambda *arguments, **keywords: None
    context = ray.init(
        "local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=folder
    )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()


if __name__ == "__main__":
    _serve(sys.argv[1])

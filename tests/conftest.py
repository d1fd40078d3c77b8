import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from support.tools import lasting_folder

os.environ.setdefault("WEIGHTCAST_TEST_RUN", str(lasting_folder()))  # xdist's workers inherit the first.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def every_warning_has_a_code(request):
    """Wherever a test makes weightcast report a warning, --allow must be able to name it."""
    from weightcast.common import coded

    uncoded = []
    with mock.patch.object(coded, "_uncoded", lambda warning: uncoded.append(warning) or coded.UNCODED):
        yield
    assert not uncoded or request.path.name == "test_plugins.py", f"Make this a Coded warning: {uncoded[0]}"


def pytest_runtest_setup(item):
    """TensorRT-LLM's source is fetched by hand, or by a CI job of its own, which selects these tests with -m."""
    if item.get_closest_marker("trtllm_source") and not os.environ.get("TENSORRT_LLM_SOURCE"):
        reason = "TENSORRT_LLM_SOURCE does not name TensorRT-LLM's source tree. See docs/reference/trtllm.md."
        if item.config.getoption("markexpr") == "trtllm_source":
            pytest.fail(reason)
        pytest.skip(reason)

import os
import uuid

import pytest

from support.servers import Proxy
from support.sources import plain_llama
from support.store import aws_settings, seaweed
from weightcast.jobs.destinations import s3_lease
from weightcast.storage import ranged

REAL_FIRST_WAIT = ranged.FIRST_WAIT


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(ranged, "FIRST_WAIT", 0.0002)
    monkeypatch.setattr(s3_lease, "LAPSE_SECONDS", 0)


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait between attempts, at their real length. No time passes."""
    asked = []
    monkeypatch.setattr(ranged, "FIRST_WAIT", REAL_FIRST_WAIT)
    monkeypatch.setattr(ranged, "pause", asked.append)
    return asked


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return plain_llama(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """38 MB: several parts for each of two ranks."""
    return plain_llama(tmp_path_factory.mktemp("large"), hidden=512, layers=6)


@pytest.fixture(scope="package")
def store():
    with seaweed() as running:
        yield running


@pytest.fixture(scope="package")
def running_proxy(store):
    with Proxy(store.port) as running:
        yield running


@pytest.fixture
def proxy(running_proxy, monkeypatch):
    """Between weightcast and the store."""
    running_proxy.reset()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_settings(running_proxy.endpoint).items():
        monkeypatch.setenv(name, value)
    return running_proxy


@pytest.fixture(scope="package")
def large_in_store(store, large):
    return store.upload(large, "large")


@pytest.fixture
def key():
    """A folder in the bucket for this test alone."""
    return uuid.uuid4().hex

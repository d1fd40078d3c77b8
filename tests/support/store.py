"""A real S3 server, SeaweedFS, that listens on loopback alone and reports to nobody."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from .tools import LOOPBACK, free_ports, tool

BUCKET, ACCESS_KEY, SECRET_KEY = "models", "DUMMYACCESSKEY", "dummy-secret-key"


def aws_settings(endpoint):
    """With these, boto3 looks for nothing in the user's files or on the network."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": LOOPBACK,
    }


def s3_error(status, code):
    """A reply for a proxy's `fault`."""
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def like_s3_express(request):
    """A directory bucket takes no Content-MD5, and lists only by prefixes that end in a slash."""
    if "Content-MD5" in request.headers:
        return s3_error(501, "NotImplemented")
    return s3_error(400, "InvalidRequest") if request.query.get("prefix", "/")[-1:] not in "/" else None


class LikeR2:
    """Takes one write to a key in each `second`."""

    def __init__(self, second):
        self.second, self.written, self.refused = second, {}, 0

    def __call__(self, request):
        if request.method != "PUT" or request.query:
            return None
        if time.monotonic() - self.written.get(request.path, -self.second) < self.second:
            self.refused += 1
            return s3_error(429, "ServiceUnavailable")
        self.written[request.path] = time.monotonic()
        return None


class Store:
    """The bucket, as seen through boto3 alone."""

    def __init__(self, port):
        self.port, self.endpoint = port, f"http://{LOOPBACK}:{port}"
        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        config = Config(retries={"total_max_attempts": 1}, proxies={}, request_checksum_calculation="when_required")
        self.client = boto3.client("s3", "us-east-1", endpoint_url=self.endpoint, config=config, **keys)

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def upload(self, folder, prefix):
        for file in Path(folder).iterdir():
            self.client.upload_file(str(file), BUCKET, f"{prefix}/{file.name}")
        return f"s3://{BUCKET}/{prefix}"

    def names(self, prefix):
        """Of every object below a folder, hidden or not."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/")
        keys = (item["Key"] for page in pages for item in page.get("Contents", ()))
        return [key.removeprefix(f"{prefix}/") for key in keys if not key.endswith("/")]

    def read(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def files(self, prefix):
        return {name: self.read(f"{prefix}/{name}") for name in self.names(prefix)}

    def uploads(self, prefix):
        """The unfinished ones, which cost money and show in no listing of objects."""
        return self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=f"{prefix}/").get("Uploads", [])

    def delete(self, prefix):
        for name in self.names(prefix):
            self.client.delete_object(Bucket=BUCKET, Key=f"{prefix}/{name}")


@contextmanager
def seaweed(parent=None):
    """Lend a Store with one empty bucket, whose data lies in a temporary folder below `parent`."""
    with tempfile.TemporaryDirectory(dir=parent) as folder, open(Path(folder, "log"), "wb") as log:
        names = [f"{server}.port{kind}" for server in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        users = {"identities": [{"name": "tests", "credentials": keys, "actions": ["Admin"]}]}
        Path(folder, "users.json").write_text(json.dumps(users))
        flags = ports | {
            **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), LOOPBACK),
            "dir": folder,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # The default waits many seconds to elect its only member.
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 4000,
            "volume.max": 64,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "users.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [tool("weed"), "server", *(f"-{name}={value}" for name, value in flags.items())]
        with subprocess.Popen(command, cwd=folder, env={"HOME": folder}, stdout=log, stderr=log) as server:
            try:
                yield _when_ready(Store(ports["s3.port"]), server, Path(log.name))
            finally:
                server.kill()


def _when_ready(store, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            if not store.client.list_buckets()["Buckets"]:
                store.client.create_bucket(Bucket=BUCKET)
            store.put("ready", b"ready")
            return store
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")

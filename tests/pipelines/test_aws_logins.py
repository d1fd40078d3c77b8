"""A profile whose login has run out. No request is ever sent."""

import json
import sys

import pytest

from support.cli import run
from support.store import aws_settings
from support.tools import LOOPBACK, free_ports

SSO = "sso_account_id = 1\nsso_role_name = r\n"
PORTAL = f"sso_start_url = http://{LOOPBACK}/start\nsso_region = us-east-1\n"
KEYS = {"Version": 1, "AccessKeyId": "DUMMY", "SecretAccessKey": "dummy", "SessionToken": "dummy"}
PROFILES = {
    "sso": SSO + PORTAL,
    "sso session": f"{SSO}sso_session = s\n[sso-session s]\n{PORTAL}",
    "failing program": f"credential_process = {sys.executable} -c 1/0\n",
    "expired keys": f"credential_process = {sys.executable} keys.py\n",
}


@pytest.mark.parametrize("profile", PROFILES)
def test_the_login_is_blamed_and_not_the_network(profile, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[default]\n{PROFILES[profile]}")
    (tmp_path / "keys.py").write_text(f"print({json.dumps(KEYS | {'Expiration': '2001-01-01T00:00:00Z'})!r})")
    [port] = free_ports(1)
    settings = aws_settings(f"http://{LOOPBACK}:{port}") | {"AWS_CONFIG_FILE": tmp_path / "config", "HOME": tmp_path}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    result = run("inspect", "s3://models/llama")
    assert result.code == 2 and "aws sso login" in result.err and "network" not in result.err

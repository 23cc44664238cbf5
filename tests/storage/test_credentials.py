"""Which keys go to which server. All keys are dummies, and all servers are on loopback."""

import json
import multiprocessing
import os
import pickle
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest

import shardfeed as sf
from shardfeed.storage.remote.boto import ProfileCredentials
from support.proxy import Proxy
from support.storage import files_at
from support.web import Web

KEYS = {"access_key_id": "given", "secret_access_key": "dummy", "region": "us-east-1"}


@pytest.fixture
def bucket(web):
    web.files = {"/box/a.bin": b"abc"}
    return web


@pytest.fixture
def aws_files(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path


def last_login(web):
    headers = web.log[-1][1]
    return re.search(r"Credential=(\w+)", headers["Authorization"])[1], headers[
        "x-amz-security-token"
    ]


def test_options_replace_the_environment_s_credentials_and_endpoint(bucket, monkeypatch):
    with Web() as other:
        other.files = bucket.files
        variables = {
            "AWS_ACCESS_KEY_ID": "inherited",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_SESSION_TOKEN": "inherited-token",
            "AWS_ENDPOINT_URL_S3": other.url,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert files_at("s3://box/a.bin", KEYS | {"endpoint": bucket.url})[0].read() == b"abc"
        assert (last_login(bucket), other.log) == (("given", None), [])
        files_at("s3://box/a.bin")
        assert last_login(other) == ("inherited", "inherited-token")
        assert variables.items() <= os.environ.items()


def test_a_signature_in_an_azure_url_replaces_the_environment_s_key(bucket, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "ZHVtbXk=")
    files_at("az://box/a.bin?sv=1&sig=s", {"endpoint": bucket.url, "account_name": "me"})
    assert (bucket.log[-1][0][-5:], bucket.log[-1][1]["Authorization"]) == ("sig=s", None)


def test_the_environment_s_proxy_is_kept(bucket, monkeypatch):
    monkeypatch.setenv("AWS_PROXY_URL", bucket.url)
    with Web() as behind:
        assert files_at("s3://box/a.bin", KEYS | {"endpoint": behind.url})[0].read() == b"abc"
    assert (bucket.log[-1][0], behind.log) == (f"{behind.url}/box/a.bin", [])


def test_half_a_login_is_refused(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    with pytest.raises(sf.ConfigError, match="gives access_key_id without secret_access_key"):
        files_at("s3://box/a.bin", {"endpoint": bucket.url, "access_key_id": "given"})


def write_renewable_keys(folder, name):
    """Keys that expire at once, so that boto3 runs the profile's program each time."""
    soon = (datetime.now(timezone.utc) + timedelta(minutes=5)).isoformat()
    keys = {"AccessKeyId": name, "SecretAccessKey": "dummy", "SessionToken": "t"}
    (folder / "keys").write_text(json.dumps({"Version": 1, "Expiration": soon, **keys}))
    (folder / "config").write_text(f"[profile work]\ncredential_process = cat {folder}/keys\n")


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize(("how", "start"), [("profile", "fork"), ("provider", "spawn")])
def test_a_profile_works_in_workers(bucket, aws_files, how, start):
    write_renewable_keys(aws_files, "first")
    options = {"profile": "work"}
    if how == "provider":
        if sys.version_info < (3, 11):
            pytest.skip("obstore's provider needs Python 3.11")
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider

        options = {
            "credential_provider": Boto3CredentialProvider(boto3.Session(profile_name="work"))
        }
    [file] = files_at("s3://box/a.bin", options | {"endpoint": bucket.url})
    assert last_login(bucket) == ("first", "t")
    write_renewable_keys(aws_files, "second")
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        assert pool.submit(file.read).result(120) == b"abc"
    assert last_login(bucket) == ("second", "t")


def test_keys_that_a_login_tool_has_rewritten_are_read_again(bucket, aws_files):
    def log_in(name):
        lines = f"[work]\naws_access_key_id = {name}\naws_secret_access_key = dummy\n"
        (aws_files / "credentials").write_text(lines)

    log_in("first")
    with Proxy(bucket.port) as proxy:
        options = {"profile": "work", "endpoint": f"http://127.0.0.1:{proxy.port}"}
        [file] = pickle.loads(pickle.dumps(files_at("s3://box/a.bin", options)))
        proxy.fault = lambda seen: "ExpiredToken" if "=first/" in str(seen.headers) else None
        log_in("second")
        assert file.read() == b"abc"
    assert last_login(bucket) == ("second", None)


@pytest.mark.parametrize("named_by", ["option", "variable"])
def test_a_profile_gives_its_keys_and_its_endpoint(bucket, aws_files, monkeypatch, named_by):
    settings = f"endpoint_url = {bucket.url}\naws_access_key_id = mine\naws_secret_access_key = d"
    (aws_files / "config").write_text(f"[profile work]\n{settings}\n")
    monkeypatch.setenv("AWS_PROXY_URL", bucket.url)  # so that a wrong endpoint is not reached
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", bucket.url)
    if named_by == "variable":
        monkeypatch.setenv("AWS_PROFILE", "work")
    files_at("s3://box/a.bin", {"profile": "work"} if named_by == "option" else None)
    assert (bucket.log[-1][0], last_login(bucket)) == (f"{bucket.url}/box/a.bin", ("mine", None))


@pytest.mark.parametrize("url", ["https://bucket.vpce-1.s3.us-east-1.vpce.amazonaws.com", None])
def test_a_provider_has_the_endpoint_of_the_profile_with_its_keys(aws_files, url):
    import boto3

    keys = "aws_secret_access_key = d\naws_access_key_id ="
    (aws_files / "config").write_text(
        f"[default]\n{keys} a\nendpoint_url = http://127.0.0.1:1\n[profile work]\n{keys} b\n"
        + (f"endpoint_url = {url}\n" if url else "")
    )
    credentials = boto3.Session(profile_name="work").get_credentials()
    provider = SimpleNamespace(credentials=credentials, config={})
    assert ProfileCredentials.replacing(provider).endpoint() == url  # which makes no request


def test_a_missing_profile_is_named(bucket, aws_files):
    with pytest.raises(sf.ConfigError, match="Cannot use the AWS profile 'absent'"):
        files_at("s3://box/a.bin", {"profile": "absent", "endpoint": bucket.url})


def test_options_that_are_no_login_leave_the_environment_s_in_force(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "inherited")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", bucket.url)
    files_at("s3://box/a.bin", {"endpoint": bucket.url, "skip_signature": "false"})
    assert last_login(bucket) == ("inherited", None)

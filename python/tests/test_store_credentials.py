"""AWS's chain of credentials, regions and public buckets. The services are mocks on loopback."""

import hashlib
import json
import os
import re
import sys

import pytest

import weightpack
from stores import KEY, SECRET, Server
from weightpack._core import Place

LATER = "2999-01-01T00:00:00Z"


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    """S3, STS, SSO and the metadata services in one. An object holds its signer's key and region."""

    def answer(request):
        role = {"Code": "Success", "SecretAccessKey": "s", "Token": "t", "Expiration": server.expiration}
        if request.path.startswith("/latest/"):
            body = json.dumps(role | {"AccessKeyId": "MACHINE"}) if request.path.endswith("/role") else "role"
        elif request.path == "/container":
            body = json.dumps(
                role | {"AccessKeyId": f"CONTAINER{len(server.requests) * server.counts or ''}"}
            )
        elif request.path.startswith("/sso") and request.headers["x-amz-sso_bearer_token"] == "login":
            role = {"accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t", "expiration": 1 << 44}
            body = json.dumps({"roleCredentials": role})
        elif action := re.search(r"Action=(\w+)", request.path + request.body.decode()):
            name = action[1]
            fields = "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
            fields += f"<AccessKeyId>{name.upper()}0123456789</AccessKeyId><Expiration>{LATER}</Expiration>"
            result = f"<{name}Result><Credentials>{fields}</Credentials></{name}Result>"
            body = f"<{name}Response>{result}</{name}Response>"
        else:
            signer = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", request.headers["Authorization"] or "")
            if signer and server.region not in (None, signer[2]):
                return 301, {"x-amz-bucket-region": server.region}, b""
            body = " ".join(signer.groups()) if signer else "anonymous"
        return 200, {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, body.encode()

    with Server(answer) as server:
        server.region, server.expiration, server.counts = None, LATER, False
        for name in "AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "HTTPS_PROXY":
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("AWS_SSO_ENDPOINT", f"{server.url}/sso")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("AWS_CONFIG_FILE")
        monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
        write_profiles(tmp_path / ".aws", server.url)
        yield server


def write_profiles(folder, url):
    (folder / "sso/cache").mkdir(parents=True)
    login = {"accessToken": "login", "expiresAt": LATER, "startUrl": f"{url}/start", "region": "us-east-1"}
    (folder / f"sso/cache/{hashlib.sha1(b'firm').hexdigest()}.json").write_text(json.dumps(login))
    (folder / "token").write_text("identity")
    (folder / "vault.py").write_text(
        'print(\'{"Version": 1, "AccessKeyId": "VAULT", "SecretAccessKey": "s"}\')'
    )
    (folder / "credentials").write_text("[work]\naws_access_key_id = WORK\naws_secret_access_key = s\n")
    sso = "sso_account_id = 123456789012\nsso_role_name = reader"
    (folder / "config").write_text(f"""
[profile work]
region = eu-west-1
[profile elsewhere]
aws_access_key_id = ELSEWHERE
aws_secret_access_key = s
services = own
[services own]
s3 =
  endpoint_url = {url}
[profile assumed]
role_arn = arn:aws:iam::123456789012:role/reader
source_profile = work
[profile pod]
role_arn = arn:aws:iam::123456789012:role/pod
web_identity_token_file = {folder}/token
[profile vault]
credential_process = {sys.executable} {folder}/vault.py
[profile broken]
credential_process = {sys.executable} -c exit(1)
[profile sso]
sso_session = firm
{sso}
[profile logged-out]
sso_session = other
{sso}
[sso-session firm]
sso_start_url = {url}/start
sso_region = us-east-1
[sso-session other]
sso_start_url = {url}/other
sso_region = us-east-1
""")


def set_variables(monkeypatch, variables):
    for setting in variables.split():
        name, value = setting.split("=")
        monkeypatch.setenv(f"AWS_{name}", value)


def signer():
    return Place("s3://bucket").read("key").decode()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", "MACHINE us-east-1"),
        ("ACCESS_KEY_ID= SECRET_ACCESS_KEY= PROFILE=", "MACHINE us-east-1"),
        ("ACCESS_KEY_ID=ENV SECRET_ACCESS_KEY=s DEFAULT_REGION=sa-east-1", "ENV sa-east-1"),
        ("PROFILE=work", "WORK eu-west-1"),
        ("PROFILE=work REGION=ap-south-1", "WORK ap-south-1"),
        ("PROFILE=elsewhere ENDPOINT_URL=", "ELSEWHERE us-east-1"),
        ("PROFILE=assumed", "ASSUMEROLE0123456789 us-east-1"),
        ("PROFILE=pod", "ASSUMEROLEWITHWEBIDENTITY0123456789 us-east-1"),
        ("PROFILE=vault", "VAULT us-east-1"),
        ("PROFILE=sso", "SSO us-east-1"),
        (
            "ROLE_ARN=arn:aws:iam::123456789012:role/pod WEB_IDENTITY_TOKEN_FILE={home}/.aws/token",
            "ASSUMEROLEWITHWEBIDENTITY0123456789 us-east-1",
        ),
        ("CONTAINER_CREDENTIALS_FULL_URI={url}/container", "CONTAINER us-east-1"),
        ("EC2_METADATA_DISABLED=true", "anonymous"),
        ("PROFILE=work SKIP_SIGNATURE=true", "anonymous"),
    ],
)
def test_each_link_of_the_chain(variables, expected, cloud, monkeypatch, tmp_path):
    set_variables(monkeypatch, variables.format(url=cloud.url, home=tmp_path))
    assert signer() == expected
    assert any("/latest/" in request.path for request in cloud.requests) == ("MACHINE" in expected)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("PROFILE=mistyped", "no such profile"),
        ("PROFILE=broken", "process"),
        ("PROFILE=logged-out", "login"),
        ("ACCESS_KEY_ID=half", "only one of"),
        ("ROLE_ARN=arn:aws:iam::123456789012:role/pod WEB_IDENTITY_TOKEN_FILE=absent", "token"),
    ],
)
def test_credentials_that_fail_do_not_become_the_machines_role(variables, cause, cloud, monkeypatch):
    set_variables(monkeypatch, variables)
    with pytest.raises((OSError, weightpack.ArgumentError), match=cause):
        signer()
    assert cloud.requests == []


def test_credentials_are_got_again_only_when_they_expire(cloud, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{cloud.url}/container")
    cloud.counts, cloud.expiration = True, "2000-01-01T00:00:00Z"
    place = Place("s3://bucket")
    assert place.read("key") != place.read("key")
    cloud.expiration = LATER
    assert place.read("key") == place.read("key")
    assert signer() == signer()


def test_a_bucket_in_another_region_is_followed_there(cloud):
    cloud.region, place = "eu-north-1", Place("s3://bucket")
    assert place.read("key") == place.read("key") == b"MACHINE eu-north-1"
    assert sum(request.path == "/bucket/key" for request in cloud.requests) == 3


def test_only_a_public_bucket_needs_no_credentials(bucket, minio, monkeypatch):
    name = bucket.removeprefix("s3://")
    Place(bucket).write("key", b"open")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch") as wrong:
        weightpack.verify(f"{bucket}/key")
    assert not any(secret in str(wrong.value) for secret in ("wrong-secret", KEY, SECRET))
    for variable in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(variable)
    with pytest.raises(PermissionError, match="no credentials were found"):
        weightpack.verify(f"{bucket}/key")
    anyone = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{name}/*",
    }
    minio.request(
        "PUT", f"{name}?policy=", json.dumps({"Version": "2012-10-17", "Statement": [anyone]}).encode()
    )
    assert Place(bucket).read("key") == b"open"


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_stores_are_anonymous_without_credentials(scheme, cloud, monkeypatch, tmp_path):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_BASE_URL", cloud.url)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", cloud.url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "account")
    # The user's own `az` would give a token.
    monkeypatch.setenv("PATH", os.devnull)
    assert Place(f"{scheme}://bucket").read("key") == b"anonymous"
    assert [request.headers["Authorization"] for request in cloud.requests] == [None]

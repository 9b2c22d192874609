"""The clouds' own clients, on loopback with dummy credentials."""

import base64
import ipaddress
import json
import socket
import struct
import zlib

import pytest
from support.models import Models
from support.server import Fail, Raw, Say
from support.wires import WIRES

from workshop.config.values import ProviderConfig
from workshop.providers import endpoints
from workshop.providers.base import ProviderError
from workshop.types.errors import WorkshopError
from workshop.types.messages import ToolSpec

KEY = "dummy-key-0123456789"
BEDROCK = "/model/m/invoke-with-response-stream"
VERTEX = "/v1/projects/p/locations/global/publishers/anthropic/models/m:streamRawPredict"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Any look-up or connection that is not for loopback is stopped, and fails the test."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    strays = []

    def guard(owner, name, host_of):
        real = getattr(owner, name)

        def guarded(*args, **options):
            host = host_of(*args, **options)
            try:
                is_loopback = ipaddress.ip_address(host).is_loopback
            except ValueError:
                is_loopback = False
            if not is_loopback:
                strays.append(host)
                raise OSError(f"{host} is not loopback")
            return real(*args, **options)

        monkeypatch.setattr(owner, name, guarded)

    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        guard(socket, name, lambda host, *_, **__: host)
    for name in ("connect", "connect_ex"):
        guard(socket.socket, name, lambda _, address: address[0])
    yield
    assert not strays


@pytest.fixture(autouse=True)
def cloud_paths(monkeypatch):
    for path in (BEDROCK, VERTEX, "/anthropic/v1/messages"):
        monkeypatch.setitem(WIRES, path, WIRES["/v1/messages"])
    monkeypatch.setitem(WIRES, "/openai/v1/responses", WIRES["/v1/responses"])


def on(cloud, url, **table):
    return Models(f"{cloud}/m", providers={cloud: ProviderConfig(cloud, url, **table)})


def aws_frames(text):
    """Write a reply in AWS's binary event stream."""
    content, closing = WIRES[BEDROCK][1](Say(text), [], "stop")
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in [(b":message-type", b"event"), (b":event-type", b"chunk")]
    )
    frames = b""
    for event in content + closing:
        payload = b'{"bytes":"%s"}' % base64.b64encode(json.dumps(event).encode())
        frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
        frames += frame + struct.pack(">I", zlib.crc32(frame))
    return Raw(frames, "application/vnd.amazon.eventstream")


@pytest.mark.slow
def test_bedrock_is_signed_for_with_a_profile_whose_token_no_error_shows(server, tmp_path):
    (tmp_path / "home/.aws").mkdir()
    (tmp_path / "home/.aws/credentials").write_text(
        f"[default]\naws_access_key_id=DUMMY\naws_secret_access_key=x\naws_session_token={KEY}\n"
    )
    server.script(aws_frames("hello"), Fail(403, f"the signed text was {KEY}"))
    with on("bedrock", server.url, region="eu-west-1") as models:
        assert models.ask().text == "hello"
        with pytest.raises(ProviderError, match="the signed text") as refused:
            models.ask()
    assert KEY not in str(refused.value)
    signature = server.requests[0].headers["authorization"]
    assert "Credential=DUMMY/" in signature and "/eu-west-1/bedrock/" in signature


@pytest.mark.parametrize(
    ("cloud", "path", "header"),
    [
        ("bedrock", "", "authorization"),
        ("vertex", "/v1", "authorization"),
        ("foundry", "/anthropic", "api-key"),
        ("azure", "", "api-key"),
    ],
)
def test_a_cloud_gets_its_own_key_and_the_users_additions(server, monkeypatch, cloud, path, header):
    monkeypatch.setenv("CLOUD_KEY", KEY)
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "another-vendors-key")
    server.script(aws_frames("hello") if cloud == "bedrock" else "hello")
    table = {"api_key_env": "CLOUD_KEY", "region": "global", "project": "p"}
    with on(cloud, server.url + path, headers={"X-Team": "a"}, body={"n": 1}, **table) as models:
        assert models.ask(tools=[ToolSpec("now", "The time.", {})]).text == "hello"
    [request] = server.requests
    assert request.headers[header].endswith(KEY)
    assert "another-vendors-key" not in str(request.headers)
    assert (request.headers["x-team"], request.body["n"]) == ("a", 1)
    assert request.body["tools"][0].get("eager_input_streaming", False) == (cloud != "azure")
    if cloud != "azure":  # Bedrock refuses a mark that is not on a block.
        assert "cache_control" in request.body["messages"][0]["content"][0]
        assert "cache_control" not in request.body and request.body["max_tokens"] == 64000


@pytest.mark.parametrize(("cloud", "path"), [("azure", ""), ("foundry", "/anthropic")])
def test_without_a_key_microsoft_gets_an_entra_token(server, monkeypatch, cloud, path):
    from azure.core.credentials import AccessToken

    class Credential:
        def get_token(self, *_, **__):
            return AccessToken(KEY, 2**40)

    monkeypatch.setattr("azure.identity.DefaultAzureCredential", Credential)
    with on(cloud, server.url + path) as models:
        models.ask()
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"


def test_unreadable_google_credentials_say_how_to_sign_in(server, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with on("vertex", server.url, project="p") as models, pytest.raises(ProviderError) as error:
        models.ask()
    assert "gcloud auth" in str(error.value)


@pytest.mark.parametrize("cloud", endpoints.CLOUDS)
def test_a_missing_extra_is_named(server, monkeypatch, cloud):
    monkeypatch.setattr(endpoints, "find_spec", lambda name: None)
    extra = endpoints.CLOUDS[cloud].extra
    with on(cloud, server.url) as models, pytest.raises(WorkshopError, match=f"`{extra}` extra"):
        models.ask()


def test_commands_keep_aws_variables_unless_bedrock_is_configured(server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEY)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY[::-1])
    with Models.on(server.url) as plain, on("bedrock", server.url) as configured:
        withheld = plain.providers.secrets.variables
        assert [name for name in withheld if "AWS" in name] == ["AWS_BEARER_TOKEN_BEDROCK"]
        assert {"AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "ANTHROPIC_AUTH_TOKEN"} <= withheld
        assert KEY not in plain.providers.secrets.hide(KEY)
        assert "AWS_SECRET_ACCESS_KEY" in configured.providers.secrets.variables


def test_a_table_that_only_shares_a_clouds_name_is_a_plain_server(server):
    table = ProviderConfig(base_url=f"{server.url}/v1")
    with Models("azure/m", providers={"azure": table}) as models:
        models.ask()
    assert server.requests[0].path == "/v1/chat/completions"

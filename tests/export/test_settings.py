"""The standard OTEL_EXPORTER_OTLP_* settings. Nothing here is sent."""

import pytest

from maf_audit import MafAuditError
from maf_audit.export.otlp import read_settings


@pytest.fixture
def read(monkeypatch):
    def read(signal="traces", endpoint=None, **settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
        return read_settings(signal, endpoint)

    return read


@pytest.mark.parametrize(
    ("settings", "grpc", "url"),
    [
        ({}, False, "http://localhost:4318/v1/traces"),
        ({"PROTOCOL": "grpc"}, True, "http://localhost:4317"),
        ({"ENDPOINT": " https://c.example/otlp/ \r"}, False, "https://c.example/otlp/v1/traces"),
        ({"ENDPOINT": "http://c.example:4317"}, True, "http://c.example:4317"),
        ({"ENDPOINT": "http://c:4317", "PROTOCOL": "http/protobuf"}, False, "http://c:4317/v1/traces"),
        ({"ENDPOINT": "c:4317"}, True, "https://c:4317"),
        ({"ENDPOINT": "c:4317", "INSECURE": "TRUE"}, True, "http://c:4317"),
        ({"ENDPOINT": "http://a", "TRACES_ENDPOINT": "http://b/as/is"}, False, "http://b/as/is"),
        ({"ENDPOINT": "http://a", "TRACES_ENDPOINT": ""}, False, "http://a/v1/traces"),
        ({"TRACES_ENDPOINT": "http://b/x", "endpoint": "http://a"}, False, "http://a/v1/traces"),
        ({"TRACES_ENDPOINT": "http://b", "signal": "metrics"}, False, "http://localhost:4318/v1/metrics"),
        (
            {"ENDPOINT": "http://a:1", "PROTOCOL": "http/protobuf", "TRACES_PROTOCOL": "grpc"},
            True,
            "http://a:1",
        ),
    ],
)
def test_endpoint_and_protocol(read, settings, grpc, url):
    found = read(**settings)

    assert (found.grpc, found.url) == (grpc, url)


def test_headers_are_read_encoded_or_plain(read):
    found = read(HEADERS="Authorization=Bearer%20a%2Cb==, x-team = pay ments,")

    assert found.headers == {"authorization": "Bearer a,b==", "x-team": "pay ments"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PROTOCOL", "http/json"),
        ("COMPRESSION", "zstd"),
        ("TIMEOUT", "10s"),
        ("TIMEOUT", "nan"),
        ("HEADERS", "Authorization: hunter2"),
        ("HEADERS", "a=hunter2%0D%0Ab"),
        ("CERTIFICATE", "no-such-file.pem"),
        ("ENDPOINT", "collector:4318"),
        ("ENDPOINT", "http://user:hunter2@collector:port"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_shown(read, name, value):
    with pytest.raises(MafAuditError, match=f"(?i){name}") as caught:
        read(**{name: value})

    assert "hunter2" not in str(caught.value)


def test_grpc_takes_no_binary_header(read):
    assert read(HEADERS="token-bin=a").headers == {"token-bin": "a"}
    with pytest.raises(MafAuditError, match="-bin"):
        read(PROTOCOL="grpc", HEADERS="token-bin=a")


@pytest.mark.parametrize("name", ["CLIENT_CERTIFICATE", "CLIENT_KEY"])
def test_grpc_takes_no_half_of_a_client_identity(read, name):
    with pytest.raises(MafAuditError, match="needs both"):
        read(PROTOCOL="grpc", **{name: __file__})


def test_an_empty_key_file_is_named(read, tmp_path):
    (key := tmp_path / "key.pem").touch()

    with pytest.raises(MafAuditError, match="CLIENT_KEY names an empty file"):
        read(PROTOCOL="grpc", CLIENT_CERTIFICATE=__file__, CLIENT_KEY=str(key))

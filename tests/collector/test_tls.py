"""The variant for use off loopback lets in only clients that speak TLS and hold a token."""

import uuid
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
import requests

from tests.collector.otlp import post, send_grpc, span_ids, spans_in, stored_ids
from tests.support.certificate import self_signed
from tests.support.servers import Collector, wait_for

CONFIGS = ["collector.yaml", "tls.yaml"]
TOKEN = uuid.uuid4().hex


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    certificate, key = self_signed(folder)
    tokens = folder / "tokens"
    tokens.write_text(f"{uuid.uuid4().hex}\n\n{TOKEN}\n")
    return {"MAF_AUDIT_TLS_CERT": certificate, "MAF_AUDIT_TLS_KEY": key, "MAF_AUDIT_TOKEN_FILE": str(tokens)}


@pytest.fixture(scope="module")
def secured(env):
    with Collector(CONFIGS, env=env) as collector:
        yield collector


def https(collector, request, authorization=f"Bearer {TOKEN}"):
    headers = {"Authorization": authorization} if authorization else {}
    url = f"https://{collector.http}/v1/traces"
    return post(url, request, headers=headers, verify=collector.env["MAF_AUDIT_TLS_CERT"])


def grpcs(collector, request, authorization=f"Bearer {TOKEN}"):
    credentials = grpc.ssl_channel_credentials(Path(collector.env["MAF_AUDIT_TLS_CERT"]).read_bytes())
    return send_grpc(
        collector, request, credentials, [("authorization", authorization)] if authorization else ()
    )


def test_a_client_with_a_token_is_let_in(secured, app):
    first, second = app.batch(1), app.batch(1)

    assert https(secured, first) == 200
    grpcs(secured, second)

    assert set(stored_ids(secured)) >= {*span_ids(first), *span_ids(second)}


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer wrong"])
def test_a_client_without_a_token_is_refused(secured, app, authorization):
    request = app.batch(1)

    assert https(secured, request, authorization) == 401
    with pytest.raises(grpc.RpcError) as refusal:
        grpcs(secured, request, authorization)

    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert span_ids(request)[0] not in stored_ids(secured)


def test_a_client_without_tls_is_refused(secured, app):
    request, url = app.batch(1), f"http://{secured.http}/v1/traces"

    # The Collector hangs up with the request unread, so a reset may come before its answer, or within it.
    with suppress(requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
        assert post(url, request, headers={"Authorization": f"Bearer {TOKEN}"}) == 400
    with pytest.raises(grpc.RpcError) as refusal:
        send_grpc(secured, request, metadata=[("authorization", f"Bearer {TOKEN}")])

    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
    assert span_ids(request)[0] not in stored_ids(secured)
    assert https(secured, request) == 200  # so it was a refusal, and no outage


@pytest.mark.parametrize(
    "unset",
    [["MAF_AUDIT_TOKEN_FILE"], ["MAF_AUDIT_TLS_KEY"], ["MAF_AUDIT_TLS_CERT", "MAF_AUDIT_TLS_KEY"]],
    ids="+".join,
)
def test_a_forgotten_setting_stops_the_collector_rather_than_opening_it(env, unset):
    incomplete = {name: value for name, value in env.items() if name not in unset}

    with pytest.raises(RuntimeError, match=r"Error: .*(token|TLS)"), Collector(CONFIGS, env=incomplete):
        pass


def test_tls_and_s3_merge(env, s3, app):
    prefix = uuid.uuid4().hex
    both = "service.extensions=[file_storage/maf_audit,bearertokenauth]"
    with Collector([*CONFIGS, "s3.yaml"], env=env | s3.collector_env(prefix), settings=[both]) as collector:
        assert https(collector, app.batch(1), None) == 401
        sent = grpcs(collector, app.batch(1))

        assert [span["spanId"] for span in spans_in(wait_for(lambda: s3.objects(prefix)).values())] == sent

"""`maf-audit notify`, on a real agent's requests. The receiver checks with Standard Webhooks' own library."""

import base64
import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing
from unittest import mock

import pytest
from agent_framework import Agent, Message, tool
from msgspec.structs import replace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from standardwebhooks import Webhook, WebhookVerificationError

from maf_audit import Rules
from maf_audit.evidence.facts import Host
from maf_audit.export import webhook
from maf_audit.export.gauges import add_request_gauges
from maf_audit.review.tell.notices import MessageFormat, message
from maf_audit.testing import ScriptedClient, call, capture
from tests.export.receiver import Answer
from tests.review.stories import ASK, DENY, History
from tests.support.cli import COMMAND, maf_audit
from tests.support.servers import wait_for
from tests.support.stores import verified

SECRET, OTHER = ("whsec_" + base64.b64encode(bytes([n]) * 32).decode() for n in (1, 2))
INBOX = "http://127.0.0.1/inbox/"
POLICY = """
default: allow
record: [{tools: pay, clear: [payee]}]
rules: [{id: two, tools: pay, decision: require_approval, approvers: {role: manager, count: 2}}]
"""


@tool
def pay(payee: str) -> str:
    return "paid"


class Desk:
    def __init__(self, governance):
        self.governance = governance

    async def ask(self):
        client = ScriptedClient([call("pay", payee="Secret Ltd")])
        self.agent = Agent(client=client, name="claims", tools=[pay], middleware=[self.governance])
        self.session = self.agent.create_session(session_id="s1")
        with self.governance.scope(user="anna"):
            [request] = (await self.agent.run("Pay", session=self.session)).user_input_requests
        return request

    async def grant(self, request):
        for name in ("mia", "max"):
            answer = await self.governance.approve(request, approver=name, roles=["manager"])
        return answer


@pytest.fixture
def desk(isolated, monkeypatch):
    monkeypatch.setenv("MAF_AUDIT_WEBHOOK_SECRET", SECRET)
    with capture(Rules(POLICY), "audit.db") as evidence:
        yield Desk(evidence.governance)


def notify(receiver, *options):
    return maf_audit("notify", "--log", "audit.db", "--url", f"{receiver.url}/token", "--once", *options)


def received(receiver, secret=SECRET):
    return [Webhook(secret).verify(request.body, request.headers) for request in receiver.requests]


def types(receiver):
    return [each["type"].removeprefix("approval.") for each in received(receiver)]


async def test_each_opening_and_settlement_is_posted_once_signed_and_without_arguments(desk, receiver):
    first = await desk.ask()
    await desk.agent.run(Message("user", [await desk.grant(first)]), session=desk.session)
    await desk.governance.reject(await desk.ask(), approver="mia", roles=["manager"], reason="Secret cause")
    maf_audit("approvals", "revoke", (await desk.ask()).id, "--actor", "ops", "--log", "audit.db")

    assert notify(receiver, "--inbox", INBOX) == (0, f"Posted 6 messages to {receiver.url}.\n", "")
    assert notify(receiver).out.startswith("Posted 0 messages")

    assert types(receiver) == ["requested", "granted", "requested", "rejected", "requested", "revoked"]
    opened, granted, _, rejected, _, revoked = (each["data"] for each in received(receiver))
    assert opened["url"] == granted["url"] == f"{INBOX}requests/{first.id}"
    assert (opened["user"], opened["tool"], opened["needs"]) == (
        "anna",
        "pay",
        [{"role": "manager", "count": 2}],
    )
    assert [each["by"] for each in (granted, rejected, revoked)] == [["mia", "max"], ["mia"], ["ops"]]
    assert not any(b"Secret" in request.body for request in receiver.requests)
    with pytest.raises(WebhookVerificationError):
        received(receiver, OTHER)


async def test_two_secrets_both_sign(desk, receiver, isolated):
    await desk.ask()
    (isolated / "secret").write_text(f"{SECRET}\r\n{OTHER}\r\n", encoding="utf-8-sig")
    notify(receiver, "--secret-file", "secret")
    assert received(receiver, SECRET) == received(receiver, OTHER) != []


async def test_a_message_is_tried_under_one_id_until_it_is_taken(desk, receiver):
    await desk.grant(await desk.ask())
    moved = Answer(307, headers=(("Location", f"{receiver.url}/elsewhere"),))
    receiver.answers = [Answer(204), Answer(500), moved, Answer(429, headers=(("Retry-After", "9"),))]
    with mock.patch("maf_audit.export.retry.time") as clock:
        clock.monotonic.return_value = 0
        result = notify(receiver)
    first, second, asked = (each.args[0] for each in clock.sleep.call_args_list)
    assert (result.code, first <= 0.25 <= second, asked) == (0, True, 9)
    assert types(receiver) == ["requested", *["granted"] * 4]
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 2
    assert ({request.path for request in receiver.requests}, "token" in result.err) == ({"/token"}, False)


@pytest.mark.parametrize(("status", "text"), [(503, "answered 503"), (410, "no more messages")])
async def test_after_a_failure_it_goes_on_from_the_message_that_failed(desk, receiver, status, text):
    await desk.grant(await desk.ask())
    receiver.answers = [Answer(), Answer(status)]
    result = notify(receiver, "--retry-for", 0 if status == 503 else 60)
    assert (result.code, text in result.err) == (2, True)
    notify(receiver)
    assert types(receiver) == ["requested", "granted", "granted"]


async def test_a_message_that_is_refused_is_named_and_holds_up_no_other(desk, receiver):
    await desk.grant(await desk.ask())
    receiver.answers = [Answer(400, b"invalid_blocks at\n/token \x1b[2J")]

    result = notify(receiver)

    refused = received(receiver)[0]["data"]["record"]
    assert f"400 Bad Request (invalid_blocks at /... \\x1b[2J) to approval.requested {refused}" in result.err
    assert (result.code, result.out.startswith("Posted 1 message")) == (2, True)
    assert (notify(receiver).code, types(receiver)) == (0, ["requested", "granted"])


async def test_a_chat_that_is_gone_stops_the_command_and_loses_no_message(desk, receiver):
    await desk.ask()
    receiver.answers = [Answer(404, b"channel_not_found")]
    result = notify(receiver, "--format", "slack", "--since", "1h")
    assert (result.code, "channel_not_found" in result.err, len(receiver.requests)) == (2, True, 1)
    assert notify(receiver, "--format", "slack").out.startswith("Posted 1 message")


@pytest.mark.parametrize("form", ["slack", "teams"])
async def test_a_chat_starts_from_now(desk, receiver, form):
    await desk.ask()
    assert notify(receiver, "--format", form).out.startswith("Posted 0 messages")
    await desk.ask()
    assert notify(receiver, "--format", form).out.startswith("Posted 1 message")


@pytest.mark.parametrize(
    ("form", "times"),
    [("json", [0] * 27), ("slack", list(range(27))), ("teams", [n // 4 for n in range(25)] + [300, 300])],
)
def test_a_chats_rate_limit_is_kept(receiver, form, times):
    waits, sent = [], []
    receiver.otherwise = lambda body: sent.append(sum(waits)) or Answer()
    sender = webhook.Webhook(receiver.url, webhook.SERVICES[form], [], 0, print)
    clock = mock.Mock(sleep=waits.append, monotonic=lambda: sum(waits), time=lambda: 0)
    with mock.patch.object(webhook, "time", clock):
        for _ in times:
            sender.post("msg_1", b"{}", "a record")
    assert sent == times


async def test_a_cursor_serves_one_url_and_does_not_hold_it(desk, receiver, isolated):
    await desk.ask()
    notify(receiver, "--cursor", "place")
    result = notify(receiver, "--cursor", "place", "--url", f"{receiver.url}/other")
    assert (result.code, "another destination" in result.err) == (2, True)
    assert "token" not in (isolated / "place").read_text()


def let_time_pass(monkeypatch):
    for module in ("state.approvals.request", "admin.revocation"):
        monkeypatch.setattr(f"maf_audit.{module}.now", lambda: "2999-01-01T00:00:00.000000Z")


@pytest.fixture
async def overdue(isolated, monkeypatch):
    """A request whose time ran out after its worker had gone."""
    monkeypatch.setenv("MAF_AUDIT_WEBHOOK_SECRET", SECRET)
    with capture(Rules(POLICY), "audit.db", inbox=True) as evidence:
        await Desk(evidence.governance).ask()
    let_time_pass(monkeypatch)


def test_an_expiry_is_recorded_and_posted_with_no_worker_and_no_key(overdue, receiver, isolated):
    (isolated / "audit.db.key").unlink()
    for _ in range(2):
        assert notify(receiver).code == 0
    assert (types(receiver), verified("audit.db").ok) == (["requested", "expired"], True)
    with closing(sqlite3.connect("audit.db")) as database:  # the inbox's copy of the arguments went with it
        assert database.execute("SELECT count(*) FROM maf_audit_sealed").fetchall() == [(0,)]


def test_with_no_right_to_write_it_says_so_and_posts_the_rest(overdue, receiver):
    refuse = "CREATE TRIGGER no BEFORE INSERT ON maf_audit_records BEGIN SELECT raise(ABORT, 'no'); END"
    with closing(sqlite3.connect("audit.db")) as database:
        database.execute(refuse)
    result = notify(receiver)
    assert (result.code, types(receiver), "only once it is recorded" in result.err) == (
        0,
        ["requested"],
        True,
    )


async def test_an_expiry_is_recorded_on_postgres_too(postgres_url, isolated, receiver, monkeypatch):
    monkeypatch.setenv("MAF_AUDIT_WEBHOOK_SECRET", SECRET)
    with capture(Rules(POLICY), postgres_url) as evidence:
        await Desk(evidence.governance).ask()
    let_time_pass(monkeypatch)
    assert (notify(receiver, "--log", postgres_url).err, types(receiver)) == ("", ["requested", "expired"])


async def test_it_follows_and_a_receiver_that_is_down_delays_no_agent(desk, receiver):
    receiver.otherwise = lambda body: Answer(503)
    env = os.environ | {"MAF_AUDIT_LOG": "audit.db", "MAF_AUDIT_WEBHOOK_URL": receiver.url}
    with subprocess.Popen([*COMMAND, "notify"], env=env, stdout=subprocess.PIPE) as process:
        try:
            request = await desk.ask()
            wait_for(lambda: receiver.requests)
            response = await desk.agent.run(
                Message("user", [await desk.grant(request)]), session=desk.session
            )
            assert response.messages[0].contents[0].result == "paid"
            receiver.otherwise = lambda body: Answer()
            wait_for(lambda: "granted" in types(receiver))
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


async def test_the_gauges_count_what_waits_for_an_answer(desk):
    reader = InMemoryMetricReader()
    add_request_gauges(MeterProvider([reader], shutdown_on_exit=False), "audit.db")

    def gauges():
        [resource] = reader.get_metrics_data().resource_metrics
        return [metric.data.data_points[0].value for metric in resource.scope_metrics[0].metrics]

    assert gauges() == [0, 0]
    first, second = await desk.ask(), await desk.ask()
    count, age = gauges()
    assert (count, 0 < age < 60) == (2, True)
    for request in (first, second):
        await desk.grant(request)
    assert gauges() == [0, 0]


HOSTILE = "<!channel> *a* [b](http://127.0.0.1) & {{DATE(x)}}\u202e"


def hostile(form):
    history = History()
    history.run()
    facts = history.call(HOSTILE, occurrence="a/b?c|d>", decision=ASK)
    request = history.ask(replace(facts, host=Host("host", user="&" * 900)))
    return json.loads(message(request, form, INBOX))


def test_slack_gets_names_as_escaped_plain_text():
    body = hostile(MessageFormat.SLACK)
    title, facts, link = body["blocks"]
    shown = "Approval needed: &lt;!channel&gt; *a* [b](http://127.0.0.1) &amp; {{DATE(x)}}\\u202e"
    assert (body["text"], body["mrkdwn"], title["text"]["text"]) == (shown, False, shown)
    assert {text["type"] for text in (title["text"], *facts["elements"])} == {"plain_text"}
    assert facts["elements"][0]["text"].endswith("…") and len(facts["elements"][0]["text"]) < 3000
    assert link["text"]["text"] == f"<{INBOX}requests/a%2Fb%3Fc%7Cd%3E|Open in the inbox>"


def test_teams_gets_names_where_markdown_is_not_read():
    [attachment] = hostile(MessageFormat.TEAMS)["attachments"]
    card = attachment["content"]
    runs = [run for block in card["body"] for run in block["inlines"]]
    assert {run["type"] for run in runs} == {"TextRun"}
    assert runs[0]["text"] == "Approval needed: <!channel> *a* [b](http://127.0.0.1) & { { DATE(x)}}\\u202e"
    assert card["actions"][0]["url"] == f"{INBOX}requests/a%2Fb%3Fc%7Cd%3E"


def test_only_what_closes_a_request_that_people_saw_is_news():
    history = History()
    history.run()
    request, held = history.ask(history.call(decision=ASK)), history.ask(history.call(), "held")
    denial = history.answer(request, "tool.denied")
    denial, failure = (
        replace(denial, data=replace(denial.data, decision=replace(DENY, source=source)))
        for source in ("policy", "policy_error")
    )
    quiet = [failure, history.answer(held, "approval.expired"), history.add("tool.denied", history.call())]
    assert [bool(message(each, MessageFormat.JSON, None)) for each in (denial, *quiet)] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("secret", "options", "text"),
    [
        ("", [], "Messages are signed"),
        ("whsec_c2hvcnQ=", [], "24 to 64 random bytes"),
        ("hunter2!", [], "24 to 64 random bytes"),
        (SECRET, ["--inbox", "javascript:1"], "--inbox must be a URL"),
        (SECRET, ["--url", "127.0.0.1/token"], "--url must be a URL"),
    ],
)
def test_a_bad_setting_is_named_and_never_quoted(isolated, receiver, monkeypatch, secret, options, text):
    monkeypatch.setenv("MAF_AUDIT_WEBHOOK_SECRET", secret)
    code, _, err = notify(receiver, *options)
    assert (code, text in err, "hunter2" in err, "token" in err) == (2, True, False, False)

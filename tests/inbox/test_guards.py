"""What the inbox refuses, and its ways to sign in. OIDC is in test_browser.py."""

import sys
import time
from unittest.mock import Mock

import pytest
from starlette.exceptions import HTTPException
from starlette.middleware.sessions import SessionMiddleware
from starlette.responses import PlainTextResponse

from maf_audit.inbox import OIDC, Approver, create_app
from maf_audit.inbox.guards import FORM_SECONDS, MAX_POST
from maf_audit.inbox.sign_in import Links
from tests.inbox.office import PEOPLE, by_cookie, page_of
from tests.support.cli import maf_audit

FORM = {"content-type": "application/x-www-form-urlencoded"}


async def test_a_stranger_gets_no_page_and_every_response_has_the_headers(office):
    page, stranger = page_of(await office.ask(987)), office.visitor()
    refused = [await stranger.get(path) for path in ("/", "/history", "/passkeys", page, page + "?whole")]
    refused += [await stranger.post(path, data={"verdict": "approve"}) for path in (page, "/passkeys")]
    assert {(each.status_code, "987" in each.text) for each in refused} == {(401, False)}
    others = [await office.visitor("mia").get(path) for path in (page, "/static/inbox.js", "/nope")]
    others += [await stranger.put("/"), await stranger.get("/", headers={"host": "other.invalid"})]
    assert [each.status_code for each in others] == [200, 200, 404, 405, 400]
    for response in (*refused, *others):
        policy = response.headers["content-security-policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
        assert (response.headers["x-frame-options"], response.headers["cache-control"]) == (
            "DENY",
            "no-store",
        )


async def test_only_a_fresh_form_of_mine_from_this_site_counts(office, monkeypatch):
    request, mia = await office.ask(5), office.visitor("mia")
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", Mock(return_value=time.time() - FORM_SECONDS - 2))
        old = await mia.token()
    tokens = ["", "é", old, *[await office.visitor(who).token() for who in ("omar", "rival")]]
    refused = [await mia.answer(request, csrf=token) for token in tokens]
    elsewhere = [{"origin": "http://localhost:1"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}]
    refused += [await mia.answer(request, headers=headers) for headers in elsewhere]
    assert [each.status_code for each in refused] == [403] * 8
    await mia.get(page_of(request), params={"csrf": await mia.token(), "verdict": "approve"})
    assert office.events() == ["approval.requested"]
    assert (await mia.answer(request, headers={"origin": "http://localhost"})).status_code == 303


async def test_a_damaged_or_oversized_form_changes_nothing(office):
    page, mia = page_of(await office.ask(5)), office.visitor("mia")
    start, sent = f"csrf={await mia.token()}&verdict=".encode(), []

    async def flood():
        yield start + b"approve&reason="
        for _ in range(1000):
            sent.append(1024)
            yield b"x" * 1024

    bodies = [start + end for end in (b"reject&verdict=approve", b"approve&reason=%ff", b"\xff", b"yes")]
    codes = [(await mia.post(page, content=body, headers=FORM)).status_code for body in (*bodies, flood())]
    assert codes == [400, 400, 400, 400, 413] and sum(sent) <= MAX_POST
    assert (await mia.post(page, json={"verdict": "approve"})).status_code == 415
    assert office.events() == ["approval.requested"]


@pytest.mark.parametrize(
    ("url", "good", "bad"),
    [
        (
            None,
            ["localhost:8000", "127.0.0.1", "[::1]:9"],
            ["a.invalid", "localhost.invalid", "x@localhost", "", "["],
        ),
        (
            "https://Bank.invalid:443/inbox",
            ["bank.invalid", "BANK.invalid:443"],
            ["localhost", "bank.invalid:8"],
        ),
    ],
)
async def test_only_the_inboxes_own_host_is_answered(office, url, good, bad):
    mia = office.visitor("mia", office.mounted(by_cookie, url=url))
    codes = [(await mia.get("/", headers={"host": host})).status_code for host in (*good, *bad)]
    assert codes == [200] * len(good) + [400] * len(bad)


async def test_the_host_can_use_its_own_session_from_an_async_function(office):
    async def authenticate(request):
        return PEOPLE.get(request.session.get("who"))

    app = office.mounted(authenticate)
    app.add_route("/login", lambda request: request.session.update(who="mia") or PlainTextResponse(""))
    visitor = office.visitor(app=SessionMiddleware(app, "secret"))
    assert (await visitor.get("/")).status_code == 401
    await visitor.get("http://localhost/login")
    assert (await visitor.answer(await office.ask(5))).status_code == 303


async def test_the_host_can_send_a_stranger_to_its_own_sign_in(office):
    def authenticate(request):
        raise HTTPException(303, headers={"Location": "/login"})

    response = await office.visitor(app=office.mounted(authenticate)).get("/")
    assert (response.status_code, response.headers["location"]) == (303, "/login")


async def test_a_link_signs_in_on_loopback_alone_until_it_ends(office, monkeypatch):
    links = Links(PEOPLE["mia"])
    app, link = office.mounted(links), f"/sign-in?token={next(iter(links.tokens))}"
    mia, remote = office.visitor(app=app), office.visitor(app=app, client=("192.0.2.1", 1))
    tries = [
        mia.get("/sign-in"),
        mia.get(link + "x"),
        mia.get(link, headers={"x-forwarded-for": "x"}),
        remote.get(link),
    ]
    assert [(await each).status_code for each in tries] == [403] * 4
    assert (await mia.get("/")).status_code == 401
    assert "httponly" in (await mia.get(link)).headers["set-cookie"]
    assert (await mia.get("/")).status_code == 200

    restarted = office.visitor(app=office.mounted(Links(PEOPLE["mia"])))
    remote.cookies = restarted.cookies = mia.cookies
    assert [(await each.get("/")).status_code for each in (remote, restarted)] == [401, 401]
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", Mock(return_value=time.time() + links.seconds + 2))
        assert (await mia.get("/")).status_code == 401
    await mia.get(link)
    await mia.post("/sign-out", data={"csrf": await mia.token()})
    assert (await mia.get("/")).status_code == 401


async def test_a_set_up_that_would_be_unsafe_is_refused(office):
    governance = office.governance
    for make, cause in [
        (lambda: create_app(governance, None), "never serves without"),
        (lambda: create_app(governance, by_cookie, url="http://bank.invalid"), "https://"),
        (lambda: create_app(governance, by_cookie, url="bank.invalid"), "https://"),
        (lambda: create_app(governance, by_cookie, trace_url="javascript:{trace_id}"), "https://"),
        (lambda: create_app(governance, Links(PEOPLE["mia"]), url="https://bank.invalid"), "loopback only"),
        (lambda: OIDC("http://login.invalid", "id"), "https://"),
        (lambda: Approver("mia", "manager"), "list of names"),
        (lambda: Approver(" "), "must name someone"),
        (lambda: Approver("mia", tenant=""), "must name someone"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            make()
    with pytest.raises(TypeError, match="Approver or None"):
        await office.visitor(app=office.mounted(lambda request: "mia")).get("/")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "never serves without a sign-in"),
        ("--approver mia --demo", "Give one of"),
        ("--approver mia --host 192.0.2.1", "loopback only"),
        ("--demo --role manager", "go with --approver"),
        ("--issuer https://login.invalid", "go together"),
        ("--demo --log real.db", "its own log"),
        ("--approver mia --log typo.db", "typo.db"),
    ],
)
def test_the_command_refuses(isolated, options, cause):
    code, _, error = maf_audit("inbox", *options.split())
    assert (code, cause in error, list(isolated.iterdir())) == (2, True, [])


def test_without_the_extra_the_command_says_how_to_get_it(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("maf_audit.inbox")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "itsdangerous", None)
    assert 'pip install ".[inbox]"' in maf_audit("inbox", "--demo").err

"""`maf-audit report`, in Chromium."""

import io
import sys
from datetime import timedelta

import apsw
import pytest
import pytest_asyncio
from msgspec import Raw
from msgspec.structs import replace
from pypdf import PdfReader

from maf_audit import Governance
from maf_audit.evidence.facts import Host, PolicyText
from maf_audit.evidence.record import encode
from tests.inbox.office import SIGNED, TWO, Office, policy
from tests.review.stories import ALLOW, ASK, DENY, History
from tests.support.browser import chromium
from tests.support.cli import maf_audit
from tests.support.scenario import write_sample_log

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Writes the report and opens it. The page must load nothing but itself, and log no error."""
    seen = []

    async def show(log, *options, code=0):
        path = tmp_path / "report.html"
        assert maf_audit("report", "--log", log, "-o", path, *options)[::2] == (code, "")
        page = await browser.new_page()
        page.on("request", lambda request: request.url == path.as_uri() or seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        await page.goto(path.as_uri())
        return page

    yield show
    assert seen == []


@pytest.fixture
def history():
    history = History()  # the record with index n is at n minutes past 9
    history.run()
    request = history.ask(history.call(decision=ASK))
    history.add("tool.denied", history.call("wipe", decision=DENY))
    history.run()
    history.spend(request, history.answer(request, approver="alice@example.com"))
    history.answer(request, "approval.refused", reason="replayed")
    history.run("s2")
    history.execute(history.call("wipe", decision=replace(DENY, enforced=False)))
    history.execute(history.call("search"), end=None)
    return history


@pytest.fixture
def log(history, tmp_path):
    return history.write(tmp_path / "audit.db")


async def texts(page, selector):
    return [" ".join(text.split()) for text in await page.locator(selector).all_text_contents()]


async def test_each_call_shows_its_chain_from_rule_to_approver_to_outcome(show, log):
    page = await show(log, "--session", "s1")
    assert await page.title() == "Audit report: Session s1"
    assert await texts(page, "#calls summary > span:nth-child(n+3)") == [
        "approval required by rule largeA person reviews it",
        "approved by alice@example.com1 replay stopped: the approval was already used",
        "ran2026-03-01 09:06:00",
        *("denied by rule neverNot here", "none asked", "denied"),
    ]
    grant = page.get_by_text("approval.granted")
    assert not await grant.is_visible()
    await page.click("#calls summary")
    assert await grant.is_visible()


async def test_a_row_shows_what_was_asked_by_whom_and_where_and_a_tool_can_be_chosen(show, history, tmp_path):
    values = {"recorded": {"amount": Raw(b"12000.50")}, "asked": {"amount": Raw(b"15000")}}
    sealed = {"recorded.iban": "sha256:00"}
    history.execute(replace(history.call("pay"), host=Host("host", "north", "anna"), sealed=sealed, **values))
    page = await show(history.write(tmp_path / "audit.db"), "--tool", "pay")
    assert await page.title() == "Audit report: All sessions, calls of pay"
    assert await texts(page, ".argument") == ["amount=12000.50 (asked 15000)", "iban (sealed)"]
    assert await texts(page, "#calls summary > span:nth-child(2) small") == ["by anna, of north", "in s2"]


async def test_a_real_agents_session(show, tmp_path):
    await write_sample_log(tmp_path / "audit.db")
    page = await show(tmp_path / "audit.db", "--session", "demo-session")
    assert await texts(page, ".legend li") == [
        "Allowed 2",
        "Transformed 1",
        "Approval required 1",
        "Denied 1",
    ]
    assert await texts(page, "#calls summary .tag") == ["ran", "ran", "ran and failed", "denied", "ran"]
    assert "approved by demo-approver1 replay stopped" in (await texts(page, "#calls summary"))[-1]
    assert "id: large-refunds" in await page.text_content("#policies pre")


async def test_the_chart_counts_each_call_once_and_the_filter_hides_the_others(show, log):
    page = await show(log)
    legend = ["Allowed 1", "Approval required 1", "Denied 1", "Not enforced 1"]
    assert await texts(page, ".legend li") == legend
    assert (await page.locator(".bars .deny").bounding_box())["height"] > 100
    await page.get_by_role("radiogroup").get_by_text("outcome unknown").click()
    assert await texts(page, "#calls summary b:visible") == ["search"]


async def test_a_time_range_shows_the_whole_of_a_call_that_reaches_into_it(show, log):
    page = await show(log, "--since", "2026-03-01T09:06", "--until", "2026-03-01T09:07")
    assert await texts(page, "#calls summary b") == ["refund"]
    assert await page.locator("#calls tbody tr").count() == 5


async def test_the_verdict_says_how_much_was_shown(show, log, tmp_path):
    beside = await (await show(log)).inner_text("#verdict")
    assert "Verified, with limits" in beside and "came from beside the log" in beside
    for name in ("key", "checkpoint"):
        (tmp_path / name).write_text(maf_audit(name, "--log", log).out, encoding="utf-8")
    page = await show(log, "--key", tmp_path / "key", "--checkpoint", tmp_path / "checkpoint")
    assert await page.inner_text("#verdict h2") == "✓ Verified"


async def test_an_export_alone_is_not_called_verified(show, history, tmp_path):
    (tmp_path / "log.jsonl").write_bytes(b"\n".join(map(encode, history.records)))
    assert await (await show(tmp_path / "log.jsonl")).inner_text("#verdict h2") == "! Not signed"


@pytest.mark.parametrize("session", ["s1", "s2", "removed"])
async def test_a_log_that_fails_anywhere_gives_a_page_that_says_so(show, log, session):
    database = apsw.Connection(str(log))
    database.execute("DELETE FROM maf_audit_records WHERE idx = 2")
    database.close()
    verdict = await (await show(log, "--session", session, code=1)).inner_text("#verdict")
    assert "Verification failed" in verdict and "lacks record 2" in verdict


async def test_text_from_records_stays_text_and_fits_a_phone(show, history, tmp_path):
    text = "</title></style></pre>\"'><img src=x><script>1</script>{{7*7}}" + "w" * 150
    history.run(text)
    history.add("policy.loaded", policy=PolicyText(text, text + "\nline 2"))
    decision = replace(ASK, rule=text, reason=text + "\u202e", policy_version=text)
    history.answer(history.ask(history.call(text, text, decision=decision)), approver=text)
    page = await show(history.write(tmp_path / "audit.db"), "--session", text)
    assert await page.locator("img, script").count() == 0
    assert await page.title() == f"Audit report: Session {text}"
    assert await page.text_content("pre") == f"{text}\nline 2\n"
    assert f"{text}\\u202e" in await page.text_content("#calls summary")
    await page.set_viewport_size({"width": 375, "height": 4000})
    await page.click("#calls summary")
    assert await page.evaluate(
        "[...document.querySelectorAll('*')].every(e => e.getBoundingClientRect().right <= 375)"
    )


@pytest.mark.parametrize("days", [0, 3, 4000])
async def test_any_span_of_time_fits_the_chart(show, history, tmp_path, days):
    history.time += timedelta(days=days)
    history.execute(history.call(decision=ALLOW))
    page = await show(history.write(tmp_path / "audit.db"))
    assert 12 <= await page.locator(".bars div").count() <= 60
    assert "Allowed 2" in await texts(page, ".legend li")


async def test_no_page_is_written_over_a_log_or_for_no_records_or_without_the_extra(log, monkeypatch):
    monkeypatch.chdir(log.parent)
    assert maf_audit("report", "--log", log, "-o", log)[::2] == (2, "--output must end in .html.\n")
    assert maf_audit("report", "--log", log, "--session", "nope").code == 1
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert '".[report]"' in maf_audit("report", "--log", log).err
    assert not (log.parent / "report.html").exists()


async def test_a_row_tells_of_votes_that_fall_short_a_passkey_and_a_missing_checkpoint(show, isolated):
    with Governance(policy, "audit.db", inbox=True) as governance:
        office = Office(governance)
        short, signed, mia = await office.ask(TWO), await office.ask(SIGNED), office.visitor("mia")
        await mia.answer(short)
        await office.visitor("anna").answer(short)
        for person in (mia, office.visitor("omar")):
            await person.sign(await person.enrol(), signed)
        governance.audit.checkpoint()
        await office.resume(signed)
        page = await show("audit.db")
    one_vote, two_keys = await texts(page, "#calls summary")
    assert "1 of 2 votes, by mia1 answer refused: own_request" in one_vote and "no checkpoint" not in one_vote
    assert "mia signed with a passkey" in two_keys and "omar signed with a passkey" in two_keys
    assert "ranno checkpoint covers 2 of its 6 records" in two_keys


async def test_a_row_says_who_changed_a_call_before_it_has_run(show, isolated):
    with Governance(policy, "audit.db", inbox=True) as governance:
        office = Office(governance)
        for amount in (TWO, 5):
            await office.visitor("mia").change(await office.ask(amount), amount="4")
    rows = await texts(await show("audit.db"), "#calls summary")
    assert [row.count("changed by mia") for row in rows] == [1, 1]


async def test_on_paper_the_calls_are_one_table_with_whole_values_and_headings_on_each_page(
    show, history, tmp_path
):
    values = {"recorded": {"settlement_amount": Raw(b"125000")}}
    for _ in range(40):
        history.execute(replace(history.call("pay"), **values))
    page = await show(history.write(tmp_path / "audit.db"))
    sheets = [sheet.extract_text() for sheet in PdfReader(io.BytesIO(await page.pdf(format="A4"))).pages]
    with_calls = [text for text in sheets if "settlement" in text]
    assert 2 <= len(with_calls) <= len(sheets) <= 4
    assert all("Call Asked Decision Approval Outcome" in " ".join(text.split()) for text in with_calls)
    assert "".join(sheets).count("settlement_amount=125000") == 40

"""No key covers the table that workers spend approvals from, so `verify` holds it to the log."""

import pytest
from msgspec.structs import replace

from maf_audit.evidence.facts import Binding
from maf_audit.log.change import Change, PutRow
from maf_audit.log.schema import Table
from maf_audit.log.transaction import encoded
from maf_audit.state.approvals.request import Request
from maf_audit.state.approvals.table import State
from tests.review.check.test_meaning import naming
from tests.support.records import Call, days_ago

BOUND = Binding("digest")


def row(request, state="pending", answer=None):
    return replace(Request.opened_by(request), state=State(state), answer=answer)


def with_rows(log, *rows):
    with log.transaction() as txn:
        for each in rows:
            txn.apply(encoded(Change((), [PutRow(Table.APPROVALS, each.key, each.state, each.encode())])))
    return log.verify()


def test_each_step_of_an_approval_agrees(log):
    request, grant, start, end = Call().approved(binding=BOUND)
    for records, state in [
        ([request], row(request)),
        ([grant], row(request, "granted", grant)),
        ([start, end], row(request, "spent", grant)),
    ]:
        log.add(records)
        assert with_rows(log, state).verdict == "verified"


@pytest.mark.parametrize("state", ["pending", "granted"])
def test_a_spent_approval_that_was_reset_is_found(log, state):
    request, grant, _, _ = log.add(Call().approved(binding=BOUND))
    assert "which the log has closed" in with_rows(log, row(request, state, grant)).messages


def test_a_reset_of_the_body_or_the_column_alone_is_found(log):
    request, grant, _, _ = log.add(Call().approved(binding=BOUND))
    spent = row(request, "spent", grant)
    with_rows(log, spent)
    log.sql("UPDATE maf_audit_approvals SET body = ?", replace(spent, state=State.GRANTED).encode())
    assert "which the log has closed" in log.verify().messages
    log.sql("UPDATE maf_audit_approvals SET body = ?, state = 'pending'", spent.encode())
    assert "disagrees with its columns" in log.verify().messages


def test_a_grant_that_only_one_side_has_or_that_names_someone_else_is_found(log):
    call = Call()
    request, grant = call.request(binding=BOUND), call.grant()
    log.add([request])
    assert with_rows(log, row(request, "granted", grant)).found == [("store", 0)]
    log.add([grant])
    assert with_rows(log, row(request)).found == [("store", 1)]
    assert with_rows(log, row(request, "granted", naming(grant, approver="x"))).found == [("store", 1)]


@pytest.mark.parametrize("terms", [{"expires": days_ago(-1)}, {"expires": None}])
def test_an_expired_request_cannot_be_revived(sqlite_log, terms):
    [request] = sqlite_log.add([Call().request(expires_days_ago=1, binding=BOUND)])
    assert with_rows(sqlite_log, row(request)).verdict == "verified"
    assert "other terms" in with_rows(sqlite_log, row(naming(request, **terms))).messages


def test_a_request_cannot_be_turned_into_one_that_needs_no_answer(sqlite_log):
    [request] = sqlite_log.add([Call().request(binding=BOUND)])
    assert "other terms" in with_rows(sqlite_log, row(naming(request, kind="held"))).messages


def test_a_copy_of_an_open_row_is_found_past_the_first_page(sqlite_log):
    rows = [row(Call().request(binding=BOUND)) for _ in range(600)]
    sqlite_log.add([each.asked for each in rows])
    result = with_rows(sqlite_log, *rows, replace(rows[0], key="copy"))
    assert result.finding_count == 1 and "which the log never had" in result.messages


@pytest.mark.parametrize("body", ["7", "x''", "'{}'", """'{"key":"k","state":"pending"}'"""])
def test_a_damaged_row_is_named(sqlite_log, body):
    sqlite_log.sql(f"INSERT INTO maf_audit_approvals VALUES ('k', 'spent', {body})")
    assert sqlite_log.verify().messages == "the table of approvals has a damaged row, k"

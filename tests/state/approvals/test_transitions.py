"""The table of approvals, cell by cell."""

import pytest

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Verdict
from maf_audit.evidence.site import untraced
from maf_audit.state.approvals.table import State, next_state

OPEN = [State.PENDING, State.GRANTED]
EXECUTIONS = [Event.TOOL_STARTED, Event.APPROVAL_FORWARDED]


def record(event, source="policy"):
    return untraced(event, Facts(decision=Verdict("deny", True, False, source), gaps={}))


@pytest.mark.parametrize("held", [False, True])
def test_closed_stays_closed(held):
    after = {
        next_state(state, record(event, source), held=held)
        for state in State
        if state not in OPEN
        for event in Event
        for source in ("policy", "policy_error")
    }
    assert after == {None}


@pytest.mark.parametrize("event", EXECUTIONS)
def test_only_a_grant_or_a_hold_can_be_spent(event):
    assert [state for state in State if next_state(state, record(event))] == [State.GRANTED]
    assert next_state(State.GRANTED, record(event)) is State.SPENT
    assert next_state(State.PENDING, record(event), held=True) is State.SPENT


@pytest.mark.parametrize("event", [Event.APPROVAL_GRANTED, Event.APPROVAL_REJECTED])
def test_a_request_takes_one_answer_and_a_hold_none(event):
    assert [state for state in State if next_state(state, record(event))] == [State.PENDING]
    assert next_state(State.PENDING, record(event), held=True) is None


@pytest.mark.parametrize("state", OPEN)
def test_a_denial_closes_a_request_and_a_policys_failure_does_not(state):
    assert next_state(state, record(Event.TOOL_DENIED)) is State.DENIED
    assert next_state(state, record(Event.TOOL_DENIED, "policy_error")) is state

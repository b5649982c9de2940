"""The inbox and a call that waits in place."""

import pytest

from maf_audit import ApprovalError, Decision
from tests.gate.test_waiting import WAITS, waiting
from tests.inbox.office import Office


async def test_a_passkey_is_needed_as_for_any_other_call(open_bank):
    bank = open_bank(lambda _: Decision.require_approval("Big", approvers={"passkey": True}), **WAITS)
    with bank.governance.scope(tenant="acme"):
        run, request = await waiting(bank)
    with pytest.raises(ApprovalError, match="passkey"):
        await bank.governance.approve(request.id, approver="mia")
    async with Office(bank.governance).visitor("mia") as mia:
        await mia.sign(await mia.enrol(), request.id)
    await run
    assert bank.effects == [("pay", 5)] and bank.one("approval.voted")["assertion"]

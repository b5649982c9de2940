"""Spending an approval. These run inside the transaction that records the execution, so one worker wins."""

from typing import NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.approval import PLAIN_RESPONSE, Pending
from maf_audit.evidence.record import Facts, Record
from maf_audit.log.transaction import Transaction
from maf_audit.middleware import binding
from maf_audit.middleware.call import Call
from maf_audit.telemetry.live import Step, contained


class Spent(NamedTuple):
    execution: Record
    grant: Record | None
    """The grant of a plain response, if this transaction wrote it."""


class Claim:
    """A call's claim on the pending record that its ID names."""

    def __init__(self, call: Call, pending: Pending) -> None:
        self._call = call
        self.pending = pending
        self._granting: Step | None = None

    def refusal(self) -> str | None:
        run, pending = self._call.run, self.pending
        services = run.services
        governed = services.enforcing and pending.kind != "hosted"
        return (
            pending.tenant_refusal(run.tenant)
            or binding.mismatch(services.journal.keys, pending, self._call.content)
            or pending.closed_because()
            or ("policy_changed" if governed and pending.policy_version != services.judge.version else None)
        )

    def lacks_approver(self, *, policy_asks: bool = False) -> bool:
        accepts, kind = self._call.run.services.accepts_plain, self.pending.kind
        named = kind == "held" or self.pending.approver is not None
        return not (named or (accepts(kind) and (not policy_asks or accepts("policy"))))

    def current(self, txn: Transaction) -> Pending | str:
        """The record as it is now, or the refusal that has arisen since it was read."""
        pending = txn.pending(self.pending.key)
        if pending is None or pending.request.id != self.pending.request.id:
            return "stale"
        return pending.closed_because() or pending

    def prepare(self) -> None:
        """Open the span of a plain response's grant. A transaction runs on another thread."""
        if self.pending.state == "pending" and self.pending.kind != "held":
            self._granting = self._call.run.step()

    def spend(self, txn: Transaction, step: Step, event: str, facts: Facts) -> Spent | str:
        pending, grant = self.current(txn), None
        if isinstance(pending, str):
            return pending
        if self._granting and pending.state == "pending":
            grant = txn.append(
                self._granting.record("approval.granted", pending.plain_answer(), pending.links)
            )
        pending = pending.moved("spent", grant)
        txn.put(pending)
        unnamed = {"approver": PLAIN_RESPONSE} if pending.answer and not pending.approver else {}
        facts = replace(facts, approval=pending.authority(), gaps=facts.gaps | unnamed)
        return Spent(txn.append(step.record(event, facts, pending.links)), grant)

    def end_grant(self, spent: Spent) -> None:
        if self._granting and spent.grant:
            self._granting.end(spent.grant)
            with contained:
                self._call.run.services.telemetry.metrics.answered(self.pending.request, spent.grant)

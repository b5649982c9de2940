"""The answers in a run's input. MAF shows function middleware only the approvals that it accepts."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from agent_framework import Content, Message
from msgspec.structs import replace

from maf_audit.evidence.approval import REPLACEMENT, Pending, pending_key
from maf_audit.evidence.identity import checked_id, fingerprint
from maf_audit.evidence.record import Approval, Facts, Record
from maf_audit.log.transaction import Transaction
from maf_audit.middleware.run import Run
from maf_audit.telemetry.live import Step, contained

T = TypeVar("T")


class Answers:
    def __init__(self, run: Run, messages: Sequence[Message]) -> None:
        self._run = run
        self._open = fresh(messages)
        """The answers whose effect is not on record yet."""
        self._known: dict[str, Pending | None] = {}

    async def look_up(self) -> str | None:
        """Read the records that the answers refer to. Returns the ID of the run that asked."""
        if not self._open:
            return None
        keys = [pending_key(answer.id) for answer in self._open]
        self._known = await self._run.commit(lambda txn: {key: txn.pending(key) for key in keys})
        resumed = None
        for pending in self._known.values():
            if pending and not pending.tenant_refusal(self._run.tenant):
                self._run.resume(pending)
                resumed = pending.request.run_id
        return resumed

    def normalised(self, messages: list[Message]) -> list[Message]:
        """An answer counts by its ID alone, but MAF drops one whose copy of the call has another."""
        mended = {}
        for answer in self._open:
            call, handle = answer.function_call, str(answer.id).partition(REPLACEMENT)[0]
            pending = self._pending(answer)
            if pending and pending.kind != "hosted" and call is not None and call.id != handle:
                mended[id(answer)] = _with(answer, function_call=_with(call, id=handle))
        if not mended:
            return messages
        return [_with(each, contents=[mended.get(id(c), c) for c in each.contents]) for each in messages]

    async def record_rejections(self) -> None:
        first: dict[str, Content] = {}
        for answer in self._open:
            taken = first.setdefault(str(answer.id), answer)  # as MAF does
            if (taken.approved is True) != (answer.approved is True):
                self._refuse(answer, "conflict")
        self._open = [answer for answer in first.values() if answer.approved is True]
        for answer in first.values():
            if answer.approved is not True:
                await self._reject(answer)

    def claim(self, request_id: object) -> None:
        """The gate has the call that this answer is for, and records what comes of it."""
        key = pending_key(request_id)
        if answers := [each for each in self._open if pending_key(each.id) == key]:
            taken = min(answers, key=lambda answer: self._refusal(answer) == "stale")
            self._open = [answer for answer in self._open if answer is not taken]

    def settle(self, *, waiting: bool) -> None:
        """Record the approvals that had no effect. MAF is `waiting` if their batch lacks other answers."""
        answers, self._open = self._open, []
        for answer in answers:
            reason, pending = self._refusal(answer), self._pending(answer)
            if pending and waiting and not reason:
                self._run.note("approval.deferred", self._about(answer), pending.links)
            else:
                self._refuse(answer, reason or "not_resumed")

    async def _reject(self, answer: Content) -> None:
        pending, reason = self._pending(answer), self._refusal(answer)
        if reason == "rejected":  # `Governance.reject` or an earlier copy has recorded it
            return
        if reason or pending is None:
            self._refuse(answer, reason or "unknown")
            return
        step = self._run.step()
        if record := await self._run.commit(partial(self._write_rejection, answer, pending, step)):
            step.end(record)
            if record.event == "approval.rejected":
                with contained:
                    self._run.services.telemetry.metrics.answered(pending.request, record)

    def _write_rejection(self, answer: Content, seen: Pending, step: Step, txn: Transaction) -> Record | None:
        pending = txn.pending(seen.key) or seen
        if pending.request.id != seen.request.id or pending.state not in ("pending", "rejected"):
            return txn.append(step.record("approval.refused", self._about(answer, "conflict"), seen.links))
        if pending.state == "rejected":
            return None
        record = step.record("approval.rejected", pending.plain_answer(), pending.links)
        txn.put(pending.moved("rejected", record))
        return txn.append(record)

    def _pending(self, answer: Content) -> Pending | None:
        pending = self._known[pending_key(answer.id)]
        return None if pending is None or pending.kind == "held" else pending  # nobody was asked about those

    def _refusal(self, answer: Content) -> str | None:
        if (pending := self._pending(answer)) is None:
            return "unknown"
        stale = "stale" if fingerprint(str(answer.id)) != pending.request_key else None
        return pending.tenant_refusal(self._run.tenant) or stale or pending.closed_because()

    def _refuse(self, answer: Content, reason: str) -> None:
        pending = self._pending(answer)
        self._run.note("approval.refused", self._about(answer, reason), pending.links if pending else ())

    def _about(self, answer: Content, reason: str | None = None) -> Facts:
        """An answer's own copy of the call is the sender's word, so nothing is taken from it."""
        mine = self._run.facts
        if pending := self._pending(answer):
            facts = pending.facts(reason=reason)
            assert facts.correlation is not None
            gaps = {
                field: gap
                for field, gap in facts.gaps.items()
                if field.endswith(("call_id", "occurrence_id"))
            }
            correlation = replace(facts.correlation, session_id=self._run.correlation.session_id)
            here = {"agent": mine.agent, "host": mine.host, "workflow": mine.workflow, "parent": mine.parent}
            return replace(facts, correlation=correlation, gaps=mine.gaps | gaps, **here)
        gaps = dict(mine.gaps)
        return replace(
            mine, approval=Approval(checked_id("request_id", answer.id, gaps)), reason=reason, gaps=gaps
        )


def fresh(messages: Sequence[Message]) -> list[Content]:
    """The answers that the model has not spoken after. Those before are history."""
    found: list[Content] = []
    for message in reversed(messages):
        types = {content.type for content in message.contents}
        if message.role == "assistant" and types - {
            "function_approval_request",
            "function_approval_response",
        }:
            break
        found[:0] = (content for content in message.contents if content.type == "function_approval_response")
    return found


def _with(original: T, **changes: object) -> T:
    changed = copy.copy(original)
    vars(changed).update(changes)
    return changed

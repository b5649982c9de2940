"""A call's way past the halts and the limits.

A start is written on the guess that no halt is new and that its shares fit. The log checks that in the
start's own transaction. Only if the guess was wrong does the gate read, and think again.
"""

import dataclasses
from datetime import datetime
from enum import Enum, auto
from functools import partial

from msgspec.structs import replace

from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.record import Facts, Record, Verdict, now
from maf_audit.gate.judgement import Judgement, question_about
from maf_audit.gate.run import Run, dropped_in
from maf_audit.log.change import Change
from maf_audit.policy.judge import Ruling
from maf_audit.state.approvals.table import Request
from maf_audit.state.approvals.votes import requester_of
from maf_audit.state.limits import gives_back, marked, taken_by, takes
from maf_audit.state.measuring import measure, ruled


class Stopped(Enum):
    """The start was not written."""

    LOOK_AGAIN = auto()


def guarded(run: Run, change: Change) -> Change | None:
    """`change`, whose last record starts a tool, with its conditions. None if a known halt covers it."""
    halts, start = run.services.halts.known, change.records[-1]
    if halts.stopping(start.data):
        return None
    return dataclasses.replace(change, halts=halts.stored, takes=taken_by(start))


async def write_start(run: Run, change: Change) -> bool:
    conditional = guarded(run, change)
    return conditional is not None and await run.write(conditional)


async def halt_on(run: Run, call: Facts) -> Record | None:
    """The halt that covers `call` now, if any."""
    return (await run.services.halts.read(run)).stopping(call)


async def looked_again(judgement: Judgement) -> Judgement:
    """What becomes of a call whose start the log did not take."""
    if halt := await halt_on(judgement.proposed.call.run, judgement.facts()):
        return dataclasses.replace(judgement, ruling=Ruling.denial("halt", halted(halt)), halt_id=halt.id)
    return await _with_totals(judgement)


async def limited(judgement: Judgement, request: Request | None) -> Judgement:
    """`judgement` with the call's shares, taken of the arguments that would run."""
    call, limits, final = judgement.proposed.call, judgement.policy.limits, judgement.enforced.final
    if judgement.outcome == "deny" or not any(limit.covers(call.tool) for limit in limits):
        return judgement
    run = call.run
    who = run.identity(run.budget.counters)
    if request:  # or each approver who resumes a call would lend it a total of their own
        user = requester_of(request.asked)
        lost = set() if user else dropped_in(request.asked.data) & {"user"}
        dropped = (who["dropped"] - {"user"}) | lost
        who |= {"user": user, "session_id": request.asked.session_id, "dropped": dropped}
    question = question_about(call, arguments=final, **who)
    digest, enforced = run.services.journal.keys.limit_key, run.services.settings.enforcing
    measured = await off_loop(final, partial(measure, limits, question, digest, enforced=enforced))
    ruling = ruled(judgement.ruling, limits, measured) if measured.denial else judgement.ruling
    return dataclasses.replace(judgement, ruling=ruling, measured=measured)


async def at_first_sight(judgement: Judgement) -> Judgement:
    """Nobody should be asked in vain, or without hearing of a limit. So such a call does not guess."""
    if judgement.measured.shares and (judgement.outcome == "require_approval" or judgement.proposed.answered):
        return await _with_totals(judgement)
    return judgement


async def _with_totals(judgement: Judgement) -> Judgement:
    if not (shares := judgement.measured.shares):
        return judgement
    totals = await judgement.proposed.call.run.totals(takes(shares, datetime.fromisoformat(now())))
    measured = judgement.measured._replace(shares=marked(shares, totals))
    ruling = ruled(judgement.ruling, judgement.policy.limits, measured)
    return dataclasses.replace(judgement, ruling=ruling, measured=measured)


def lets_pass(request: Request, judgement: Judgement) -> bool:
    """Whether `request` named each limit that the call is over. A yes to another question passes none."""
    named = {share.key for share in request.asked.data.limits if share.over}
    return all(share.key in named for share in judgement.measured.shares if share.over and share.enforced)


def ending(start: Record, end: Record) -> Change:
    """Records `end`, and gives back the shares of a call that surely did not run."""
    return Change([end], gives_back=taken_by(start) if gives_back(end) else ())


def denied_by(halt: Record, call: Facts) -> Facts:
    """The facts of a call that no policy has seen, and that `halt` stops."""
    verdict = Verdict("deny", enforced=True, transformed=False, source="halt", reason=halted(halt))
    return replace(call, decision=verdict, halt_id=halt.id)


def halted(halt: Record) -> str:
    """The operator's own reason is not for the model, nor for whoever talks to it."""
    return f"An operator has halted this tool (halt {halt.id})"

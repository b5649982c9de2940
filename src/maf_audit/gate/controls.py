"""A call's way past the halts.

A start is written on the guess that nothing has changed since this worker last looked. The log checks that
guess in the start's own transaction. Only if it was wrong does the gate read, and think again.
"""

import dataclasses
from enum import Enum, auto

from msgspec.structs import replace

from maf_audit.evidence.record import Facts, Record, Verdict
from maf_audit.gate.judgement import Judgement
from maf_audit.gate.run import Run
from maf_audit.log.change import Change
from maf_audit.policy.judge import Ruling


class Stopped(Enum):
    """The start was not written."""

    LOOK_AGAIN = auto()


def guarded(run: Run, change: Change) -> Change | None:
    """`change`, whose last record starts a tool, with its conditions. None if a known halt covers it."""
    halts = run.services.halts.known
    if halts.stopping(change.records[-1].data):
        return None
    return dataclasses.replace(change, halts=halts.stored)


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
    return judgement


def denied_by(halt: Record, call: Facts) -> Facts:
    """The facts of a call that no policy has seen, and that `halt` stops."""
    verdict = Verdict("deny", enforced=True, transformed=False, source="halt", reason=halted(halt))
    return replace(call, decision=verdict, halt_id=halt.id)


def halted(halt: Record) -> str:
    """The operator's own reason is not for the model, nor for whoever talks to it."""
    return f"An operator has halted this tool (halt {halt.id})"

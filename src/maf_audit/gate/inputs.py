"""A run's input: judging it, remembering from it, and writing the run's first record."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from maf_audit.evidence.decision import Decision, RunInput
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import Record
from maf_audit.gate.memory import Additions, Memory, Outdated, in_force, seen_in
from maf_audit.gate.recording import with_engine
from maf_audit.gate.run import Run
from maf_audit.gate.shadow import ask_shadow
from maf_audit.log.change import Change
from maf_audit.policy.judge import Snapshot
from maf_audit.policy.remember import Found
from maf_audit.state.commit import Attempt

Words = Mapping[str, str]
"""The texts of a `RunInput`."""


async def begin(
    run: Run,
    text: Callable[[], Words | None],
    said: Callable[[], Words | None],
    resumed_run_id: str | None,
    history: tuple[str, ...] = (),
) -> Decision | None:
    """Judge the input, if it has `text` to judge, and record the start. Returns the denial, if any.

    `said` is the part of it that a person has just written, from which values may be remembered.
    """
    facts = run.caller.facts
    if resumed_run_id:
        facts = replace(facts, resumed_run_id=resumed_run_id)
    if history:
        facts = replace(facts, history=history)
    policy, shadow = run.policy(), run.shadow()
    is_read = policy.judge.reads_input or (shadow is not None and shadow.reads_input)
    words = text() if is_read else None
    if words is None:
        run.record_start(facts)
        return None
    while True:
        with suppress(Outdated):
            return await _judge(run, facts, policy, words, said)


async def _judge(
    run: Run, facts: Facts, policy: Snapshot, words: Words, said: Callable[[], Words | None]
) -> Decision | None:
    # 1. Ask both policies.
    memories = run.memories(policy.judge, run.caller)
    for each in memories:
        await each.look(run.log_if_able(), may_guess=False)
    shadow, second, ruling = run.shadow(), None, None
    if shadow and shadow.judges_input:
        second = await ask_shadow(shadow, _question(run, words, seen_in(memories, shadow=True)))
    if policy.judges_input:
        with run.span.active():
            ruling = await run.ask_policy(policy, _question(run, words, seen_in(memories, shadow=False)))

    # 2. What cannot be remembered must not reach the model.
    found = {}
    if memories:
        found = _found_in(run, memories, words, said())
    memory = in_force(memories)
    if memory:
        facts = replace(facts, recalled=memory.recalled(None))
        ruling = ruling and memory.checked(ruling)
        problem = found[memory].problem
        if problem and not (ruling and ruling.outcome == "deny"):
            ruling = policy.denial("policy_error", problem)
    ruling = ruling and ruling._replace(enforced=run.services.settings.enforcing)

    # 3. Record it.
    gaps = dict(facts.gaps)
    fields = run.recorder.verdicts(policy.recording, "", ruling, second, gaps)
    if ruling:
        correlation = with_engine(facts.correlation, ruling, gaps)
    else:
        correlation = facts.correlation
    facts = replace(facts, correlation=correlation, gaps=gaps, **fields)
    denial = None
    if ruling and ruling.outcome == "deny":
        denial = ruling.decision
    if denial:
        first = run.span.site.record(Event.RUN_DENIED, facts)
    else:
        first = run.new_start(facts)
    if memories:
        await _record_with_additions(run, first, found)
    else:
        run.queue(Change([first]))
        run.began_with(first)
    return denial


def _question(run: Run, words: Words, seen: Mapping[str, object]) -> RunInput:
    return RunInput(**{**words, **run.caller.question(run.budget.counters), "seen": seen})


def _found_in(run: Run, memories: Sequence[Memory], words: Words, said: Words | None) -> dict[Memory, Found]:
    found = {}
    for memory in memories:
        new = _question(run, said, memory.seen) if said else None
        found[memory] = memory.find_in_input(_question(run, words, memory.seen), new)
    return found


async def _record_with_additions(run: Run, first: Record, found: Mapping[Memory, Found]) -> None:
    """On condition that what its decision read still holds. Raises `Outdated`."""

    async def plan(attempt: Attempt, additions: Additions) -> Record:
        for memory, its_own in found.items():
            if not memory.is_shadow:
                await memory.require_current(attempt)
            if first.event == Event.RUN_DENIED or its_own.problem:
                continue
            if await additions.prepare(memory, its_own, "input"):  # another run has filled the list
                raise Outdated
        return first

    try:
        run.began_with(await run.record_with_additions(Change([first]), run.caller, plan))
    except Outdated:
        raise
    except BaseException:  # it lands all the same, with no additions
        run.began_with(first)
        raise

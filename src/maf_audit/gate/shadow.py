"""A second policy's answer. It is recorded, and nothing that it does or raises reaches the call."""

import logging
import threading
from typing import NamedTuple

from maf_audit.evidence.decision import RunInput, ToolCall
from maf_audit.evidence.digest import off_loop, same
from maf_audit.evidence.identity import Gaps
from maf_audit.evidence.record import Verdict
from maf_audit.policy.asking import spare_threads
from maf_audit.policy.judge import Judge

logger = logging.getLogger("maf_audit")

_THREADS = threading.Semaphore(64)
"""A function that hangs keeps its thread. It must not use up those that tools and the real policy need."""


class Shadow(NamedTuple):
    verdict: Verdict
    gaps: Gaps


async def ask_shadow(judge: Judge, question: ToolCall | RunInput, arguments: object = None) -> Shadow:
    """`question` must be a copy that nobody else holds. `arguments` are the call's own."""
    token = spare_threads.set(_THREADS)
    try:
        policy, gaps = judge.snapshot(), Gaps()
        ruling = await policy.ask(question)
        changed = None if ruling.decision.outcome == "deny" else ruling.decision.arguments
        transformed = changed is not None and not await off_loop(changed, same, dict(changed), arguments)
        verdict = policy.verdict(ruling, gaps, enforced=False, transformed=transformed)
        return Shadow(verdict, {f"shadow.{field}": gap for field, gap in gaps.items()})
    except Exception as error:  # from its `version`, or a transform that has no digest
        logger.warning("The shadow policy raised %s", type(error).__name__)
        return Shadow(Verdict("deny", False, False, "policy_error"), {})
    finally:
        spare_threads.reset(token)

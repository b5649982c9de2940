"""A second policy's answer. It is recorded, and nothing that it does or raises reaches the call."""

import logging
import threading
from typing import NamedTuple

from maf_audit.evidence.decision import Decision, RunInput, ToolCall
from maf_audit.evidence.digest import off_loop, same
from maf_audit.policy.asking import spare_threads
from maf_audit.policy.judge import Judge, Ruling

logger = logging.getLogger("maf_audit")

_THREADS = threading.Semaphore(64)
"""A function that hangs keeps its thread. It must not use up those that tools and the real policy need."""


class Shadow(NamedTuple):
    ruling: Ruling
    transformed: bool


async def ask_shadow(judge: Judge, question: ToolCall | RunInput, arguments: object = None) -> Shadow:
    """`question` must be a copy that nobody else holds. `arguments` are the call's own."""
    token = spare_threads.set(_THREADS)
    try:
        ruling = await judge.snapshot().ask(question)
        changed = None
        if ruling.decision.outcome != "deny":
            changed = ruling.decision.arguments
        transformed = changed is not None and not await off_loop(changed, same, dict(changed), arguments)
        return Shadow(ruling._replace(enforced=False), transformed)
    except Exception as error:  # from its `version`, or a transform that has no digest
        logger.warning("The shadow policy raised %s", type(error).__name__)
        return Shadow(Ruling(Decision("deny"), "policy_error", enforced=False), False)
    finally:
        spare_threads.reset(token)

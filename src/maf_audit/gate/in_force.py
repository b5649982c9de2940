"""Changing the policy of running agents. The gate only ever sees a `Judge`, which never changes."""

import logging
import threading
from contextlib import suppress
from typing import Any

from maf_audit.evidence.errors import AuditError, PolicyError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts
from maf_audit.gate.recording import MAX_REASON
from maf_audit.gate.services import Services
from maf_audit.log.change import Change
from maf_audit.policy.combine import Combined, members
from maf_audit.policy.judge import Judge, Policy
from maf_audit.policy.watching import Watched
from maf_audit.state import policies
from maf_audit.telemetry import warn_of_failure
from maf_audit.telemetry.live import Step

logger = logging.getLogger("maf_audit")

SHADOW_TIMEOUT = 0.1


def judges(policy: Policy | None, shadow: Policy | None, timeout: float) -> tuple[Judge, Judge | None]:
    """Of both policies, with each watched file as it is now."""
    return (
        Judge(_as_now(policy), timeout),
        None if shadow is None else Judge(_as_now(shadow), min(timeout, SHADOW_TIMEOUT)),
    )


class PolicyKeeper:
    """Keeps `services` on the policies that were last given, and on the last good text of their files."""

    def __init__(
        self, services: Services, policy: Policy | None, shadow: Policy | None, timeout: float
    ) -> None:
        self._services = services
        self._policy, self._shadow = policy, shadow
        self._timeout = timeout
        self._lock = threading.RLock()
        self._watched: set[Watched[Any]] = set()
        if _watched(policy, shadow):
            self.use(policy)

    def use(self, policy: Policy | None) -> None:
        """Nothing here waits for the log. It writes in order, so a text precedes the decisions under it."""
        services, watched = self._services, _watched(policy, self._shadow)
        with self._lock:
            for each in watched:  # before its rules are read, or a change between the two would be missed
                each.tell(self)
            judge, shadow = judges(policy, self._shadow, self._timeout)
            for text in (*judge.texts, *(shadow.texts if shadow else ())):
                services.journal.queue(policies.loaded(text))
            services.telemetry.metrics.add_rules(judge.rule_ids)
            services.judge, services.shadow = judge, shadow
            self._policy, new, self._watched = policy, watched - self._watched, watched
        for each in new:
            try:  # a counter that first appears at 1 shows no increase
                services.telemetry.metrics.policy_refusals.add(0)
            except Exception as error:
                warn_of_failure(error)
            if each.refusal:
                self.file_changed(each)

    def file_changed(self, watched: Watched[Any]) -> None:
        with self._lock, suppress(AuditError):  # the log is closed, so no more calls are judged
            if watched in self._watched and (why := watched.refusal or self._reload(watched)):
                self._record_refusal(why)

    def _reload(self, watched: Watched[Any]) -> str | None:
        """Rules that are valid alone may still not go with the policies that they are combined with."""
        try:
            self.use(self._policy)
        except AuditError:
            raise
        except Exception as error:
            if isinstance(error, PolicyError):
                cause = str(error)
            else:
                cause = type(error).__name__
            logger.error("The last good policy stays in force. %r: %s", watched, cause)
            return f"{watched!r}: {cause}"
        return None

    def _record_refusal(self, why: str) -> None:
        reason = "".join(char if char.isprintable() else "?" for char in why[:MAX_REASON])
        with Step(self._services.telemetry, None) as step:
            record = step.site.record(
                Event.POLICY_REFUSED, Facts(reason=reason, error_type="PolicyError", gaps={})
            )
            self._services.journal.queue(Change([record]))
            step.end(record)


def _watched(*given: Policy | None) -> set[Watched[Any]]:
    return {member for policy in given for member in members(policy) if isinstance(member, Watched)}


def _as_now(policy: Policy | None) -> Policy | None:
    if not _watched(policy):
        return policy
    now = tuple(each.current if isinstance(each, Watched) else each for each in members(policy))
    if isinstance(policy, Combined):
        return Combined(now)
    return now[0]

"""What all the runs of one `Governance` share."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import RequestKind
from maf_audit.log.journal import Journal
from maf_audit.middleware.host import Resolver
from maf_audit.policy.judge import Judge
from maf_audit.telemetry.live import Telemetry

Mode = Literal["enforce", "observe"]
PlainApprovals = Literal["always_require", "all", "none"]
OnCallIdGap = Literal["default", "deny", "allow"]


@dataclass(frozen=True, slots=True)
class Services:
    journal: Journal
    judge: Judge
    telemetry: Telemetry
    resolver: Resolver | None
    resolver_timeout: float
    enforcing: bool
    approval_ttl: timedelta
    plain_approvals: PlainApprovals
    on_call_id_gap: OnCallIdGap

    def accepts_plain(self, kind: RequestKind) -> bool:
        """Whether an approval that names nobody is enough for this kind of request."""
        if self.plain_approvals == "always_require":
            return kind in ("always_require", "hosted")
        return self.plain_approvals == "all"

    def denies(self, call_id_gap: Gap) -> bool:
        if self.on_call_id_gap == "default":
            return call_id_gap.reason not in ("too_long", "substituted")
        return self.on_call_id_gap == "deny"

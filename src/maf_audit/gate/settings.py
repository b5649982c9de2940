"""The options of one `Governance`."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, get_args

from maf_audit.evidence.facts import RequestKind
from maf_audit.evidence.identity import Gap

Mode = Literal["enforce", "observe"]
PlainApprovals = Literal["always_require", "all", "none"]
OnCallIdGap = Literal["default", "deny", "allow"]
OnPolicyChange = Literal["void", "rejudge"]
OnLogFailure = Literal["fail", "continue"]

_LONGEST_TTL = timedelta(days=3650)


@dataclass(frozen=True, slots=True)
class Settings:
    """See `Governance`."""

    mode: Mode = "enforce"
    approval_ttl: timedelta = timedelta(days=1)
    plain_approvals: PlainApprovals = "always_require"
    on_call_id_gap: OnCallIdGap = "default"
    inherit: bool = True
    on_policy_change: OnPolicyChange = "void"
    inbox: bool = False
    inbox_history: timedelta = timedelta(days=30)
    on_log_failure: OnLogFailure = "fail"
    approval_wait: timedelta | None = None

    def __post_init__(self) -> None:
        for name, kind in (
            ("mode", Mode),
            ("plain_approvals", PlainApprovals),
            ("on_call_id_gap", OnCallIdGap),
            ("on_policy_change", OnPolicyChange),
            ("on_log_failure", OnLogFailure),
        ):
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} must be one of {', '.join(map(repr, get_args(kind)))}")
        _require_length("approval_ttl", self.approval_ttl)
        if self.approval_wait is not None:
            _require_length("approval_wait", self.approval_wait)
            if not self.inbox:
                raise ValueError("approval_wait needs inbox=True, or nobody could see what a call waits for")
        if not (
            isinstance(self.inbox_history, timedelta) and timedelta(0) <= self.inbox_history <= _LONGEST_TTL
        ):
            raise ValueError("inbox_history must be a timedelta from zero to ten years")

    @property
    def keep_seconds(self) -> int:
        """For how long a closed request's call stays sealed."""
        if not self.inbox:
            return 0
        return int(self.inbox_history.total_seconds())

    @property
    def enforcing(self) -> bool:
        return self.mode == "enforce"

    def check_policy(self, policy: object) -> None:
        if self.on_log_failure == "continue" and self.enforcing and policy is not None:
            raise ValueError(
                'on_log_failure="continue" needs mode="observe": an enforced call must be on record'
            )

    def accepts_plain(self, kind: RequestKind) -> bool:
        """Whether an approval that names nobody is enough for this kind of request."""
        if self.plain_approvals == "always_require":
            return kind in ("always_require", "middleware", "hosted")
        return self.plain_approvals == "all"

    def denies(self, call_id_gap: Gap) -> bool:
        if self.on_call_id_gap == "default":
            return call_id_gap.reason not in ("too_long", "substituted")
        return self.on_call_id_gap == "deny"


def _require_length(name: str, value: object) -> None:
    if not (isinstance(value, timedelta) and timedelta(0) < value <= _LONGEST_TTL):
        raise ValueError(f"{name} must be a timedelta above zero, and ten years at most")

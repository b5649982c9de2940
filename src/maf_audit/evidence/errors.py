"""The errors that users catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class MafAuditError(Exception):
    """The root of every error that maf-audit raises on purpose."""


class AuditError(MafAuditError):
    """The audit log could not be opened, read or written."""

    tool_ran: bool = False
    """Whether the interrupted run had released a tool, or a provider had run one. If not, retry."""


class PolicyError(MafAuditError):
    """A policy could not be loaded."""


class ApprovalError(MafAuditError):
    """An answer to an approval request was refused."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        """The code in the `approval.refused` record, such as `expired`."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that installs it."""
    try:
        yield
    except ImportError as error:
        raise MafAuditError(
            f'This needs the "{extra}" extra. In a clone of maf-audit, run: pip install ".[{extra}]"'
        ) from error

"""Governance spans, a tamper-evident audit log and single-use approvals for Microsoft Agent Framework."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maf_audit.evidence.decision import Counters, Decision, RunInput, ToolCall
    from maf_audit.evidence.errors import ApprovalError, AuditError, MafAuditError, PolicyError
    from maf_audit.governance import Governance
    from maf_audit.log.journal import AuditLog
    from maf_audit.policy.combine import combine
    from maf_audit.policy.rules import Rules

__all__ = [
    "ApprovalError",
    "AuditError",
    "AuditLog",
    "Counters",
    "Decision",
    "Governance",
    "MafAuditError",
    "PolicyError",
    "Rules",
    "RunInput",
    "ToolCall",
    "combine",
]

# Imported on first use, so that the command starts without loading the framework.
_HOMES = {
    "evidence.decision": ("Counters", "Decision", "RunInput", "ToolCall"),
    "evidence.errors": ("ApprovalError", "AuditError", "MafAuditError", "PolicyError"),
    "governance": ("Governance",),
    "log.journal": ("AuditLog",),
    "policy.combine": ("combine",),
    "policy.rules": ("Rules",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"maf_audit.{module}"), name)
        raise AttributeError(f"module 'maf_audit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__

"""One call of a tool: its validated IDs and its digests."""

import os
from typing import Any

from agent_framework import Content, FunctionTool
from msgspec.structs import replace

from maf_audit.evidence.digest import Undigestible, canonical, digest
from maf_audit.evidence.identity import Gap, checked_call_id, checked_id, checked_name, fingerprint
from maf_audit.evidence.record import Facts
from maf_audit.middleware.arguments import Arguments, parsed
from maf_audit.middleware.elsewhere import Runner
from maf_audit.middleware.run import Run

OWN_HANDLE = "maf-audit-request-"
"""Starts the ID that we give a request whose own cannot be trusted. It is no occurrence ID."""


class Call:
    def __init__(
        self,
        run: Run,
        content: Content,
        tool: FunctionTool | None,
        *,
        reused: bool = False,
        runner: Runner | None = None,
    ) -> None:
        """`content` is the call as the model made it, or as the session kept it."""
        self.run = run
        self.content = content
        self.tool = tool
        self.hosted = runner == "provider" if runner else bool(content.hosted or content.informational_only)
        foreign = self.hosted or runner == "application"  # MAF gives such a call no occurrence ID
        self.gaps = gaps = dict(run.facts.gaps)
        name = tool.name if tool else content.name or content.tool_name or (foreign and content.type) or None
        self.name = checked_name("tool", name, gaps)
        self.call_id = checked_call_id(
            content.image_id or content.call_id, None if foreign else content.id, gaps
        )
        self.occurrence_id = None if foreign else checked_id("occurrence_id", content.id, gaps)
        if self.occurrence_id and self.occurrence_id.startswith(OWN_HANDLE):
            self.occurrence_id, gaps["occurrence_id"] = None, Gap("reissued")
        if reused:
            self.mark_reused()
        self.use_salt(os.urandom(16).hex())

    def mark_reused(self) -> None:
        if self.occurrence_id:
            self.gaps["occurrence_id"] = Gap("reused", fingerprint(self.occurrence_id))
            self.occurrence_id = None

    def use_salt(self, salt_id: str) -> None:
        """A resumed call takes its request's salt, so that equal actions show equal digests."""
        self.salt_id = salt_id
        self._salt = self.run.services.journal.keys.salt(salt_id)

    def identity(self, arguments: object) -> str:
        return digest(self._salt, canonical(self.tool.name if self.tool else self.name or "", arguments))

    def facts(self, seen: str | None = None, enforced: str | None = None, **changes: Any) -> Facts:
        correlation = replace(
            self.run.correlation,
            call_id=self.call_id,
            occurrence_id=self.occurrence_id,
            input_identity=seen,
            enforced_identity=enforced,
        )
        fields = {
            "tool": self.name,
            "registered": self.tool is not None,
            "hosted": self.hosted,
            "correlation": correlation,
            "salt_id": self.salt_id if seen else None,
            "gaps": dict(self.gaps),
        }
        return replace(self.run.facts, **fields | changes)

    def as_asked(self, **changes: Any) -> Facts:
        """The facts of a call that no policy has seen."""
        if self.content.arguments is None and self.content.type != "function_call":
            return self.facts(**changes)
        try:
            identity = self.identity(Arguments.of(self.tool, parsed(self.content)).final)
        except Undigestible as error:
            self.gaps["input_identity"] = Gap(error.code)
            return self.facts(**changes)
        return self.facts(identity, identity, **changes)

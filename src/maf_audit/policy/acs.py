"""A manifest of the Agent Control Specification as the policy, judged by ACS's own engine."""

import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from maf_audit.evidence.decision import Decision, Engine, FixedReason, RunInput, ToolCall
from maf_audit.evidence.errors import PolicyError, needs_extra
from maf_audit.evidence.facts import FRAMEWORK
from maf_audit.evidence.stamps import timestamp
from maf_audit.policy.acs_files import place_in, read_sources
from maf_audit.policy.rules import RuleError
from maf_audit.policy.values import JsonConverter, Unjudgeable, dropped_names

with needs_extra("acs"):
    import agent_control_spec as acs
    import agent_hooks as hooks
    from agent_hooks.path import PathError, apply

ENGINE = "agent-control-spec"

_POINTS = ("input", "pre_tool_call")
_UNKNOWN = "unknown"
"""Stands for an ID that the engine requires and the run lacks. It never reaches a record."""
_FAILURE = re.compile(r"runtime_error:[a-z_]{1,64}")
_CEDARS_OWN = re.compile(r"no_matching_policy|policy\d{1,4}")


class AcsPolicy:
    """Rego or Cedar, compiled once. Threads may share it.

    Args:
        manifest: The manifest's path. Any fault in it, or in a file that it names, raises `PolicyError`.
        ignore: Points that the manifest binds and that may go unenforced, such as `output`.
        **options: For `agent_control_spec.ActivatedPolicy`, such as `annotator_dispatcher` or `limits`.
    """

    def __init__(self, manifest: str | os.PathLike[str], *, ignore: Collection[str] = (), **options: Any):
        path = Path(manifest)
        sources = read_sources(path)
        readable, folder = path, ""
        if sources.need_copies():
            folder = os.path.realpath(tempfile.mkdtemp(prefix="maf-audit-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)  # the engine may read late
            sources.copy_to(Path(folder))
            readable = place_in(Path(folder), path.resolve())
        try:
            self._engine = acs.ActivatedPolicy(str(readable), **options)
        except (ValueError, RuntimeError) as error:
            raise PolicyError(f"{path}: {str(error).replace(folder, '')}") from None
        if read_sources(path) != sources:
            raise PolicyError(f"{path}: the policy changed while it was being loaded. Load it again")

        bound = self._engine.intervention_points
        if "pre_tool_call" not in bound:
            raise PolicyError(f"{path} binds no policy to pre_tool_call, so nothing would judge tool calls")
        idle = sorted({*bound} - {*_POINTS, *ignore})
        if idle:
            raise PolicyError(
                f"{path} binds {', '.join(idle)}, but maf-audit enforces only input and pre_tool_call. "
                f"Remove what is not enforced, or pass ignore={idle}"
            )
        self.version = sources.version
        self.judges_input = "input" in bound
        self.rule_ids = sources.codes
        self._reads_facts = sources.names_facts
        self._sessions: dict[str, hooks.AgentContextBuilder] = {}

    def __call__(self, call: ToolCall) -> Decision:
        try:
            arguments = JsonConverter().convert(call.arguments)
        except Unjudgeable as error:
            raise RuleError("acs:arguments", str(error)) from None
        # Where a call has no usable ID, its occurrence identifies it, as it does in MAF.
        call_id = call.call_id or call.occurrence_id or _UNKNOWN
        context = self._session(call).pre_tool_call(call_id=call_id, name=call.tool, args=arguments)
        verdict, identity = self._evaluate(context, call)
        rule, engine = self._rule(verdict), Engine(ENGINE, identity, identity)
        if verdict.is_liftable:
            return Decision("require_approval", _reason("needs approval", rule), rule, engine=engine)
        if verdict.decision.blocks:
            return Decision("deny", _reason("denies this call", rule), rule, engine=engine)
        if verdict.transform is None:
            return Decision("allow", None, rule, engine=engine)

        changed = _transformed(arguments, verdict.transform)
        context["target"] = context["tool_call"]["args"] = changed
        engine = Engine(ENGINE, identity, _identity(context))
        return Decision("allow", None, rule, _restored(changed, arguments, call.arguments), engine)

    def judge_input(self, run: RunInput) -> Decision:
        if not self.judges_input:
            return Decision.allow()
        verdict, identity = self._evaluate(self._session(run).input(content=run.text), run)
        rule, engine = self._rule(verdict), Engine(ENGINE, identity, identity)
        if verdict.decision is hooks.Decision.ALLOW:
            return Decision("allow", None, rule, engine=engine)
        # An input can be neither changed nor held, and must not reach the model as it is.
        return Decision("deny", _reason("does not accept this input", rule), rule, engine=engine)

    def run_finished(self, run_id: str) -> None:
        self._sessions.pop(run_id, None)

    def __repr__(self) -> str:
        return f"<AcsPolicy {self.version}>"

    def _session(self, question: ToolCall | RunInput) -> hooks.AgentContextBuilder:
        # We can't tell what the policy reads, and it would take a dropped name for nobody.
        dropped = [name for name in dropped_names(question) if name != "facts" or self._reads_facts]
        if dropped:
            raise RuleError(f"acs:{dropped[0]}_dropped")
        if question.run_id not in self._sessions:
            self._sessions[question.run_id] = hooks.AgentContextBuilder(
                agent_id=question.agent_id or question.agent or _UNKNOWN,
                agent_name=question.agent,
                framework=FRAMEWORK,
                # The engine's identities have no salt, and all else that they cover is on record.
                # Without this noise, a reader of the log could confirm a guess at the arguments.
                session_id=f"{question.run_id}:{secrets.token_hex(16)}",
            )
        return self._sessions[question.run_id]

    def _evaluate(self, context: dict[str, Any], question: ToolCall | RunInput) -> tuple[hooks.Verdict, str]:
        context |= _surroundings(question)
        # ACS's stock policies read these under `envelope`, and take a missing budget for zero.
        context["envelope"] = {key: context[key] for key in ("agent", "session", "budgets")}
        identity = _identity(context)
        verdict = self._engine.evaluate(context["interception_point"], context)
        if verdict.reason and verdict.reason.startswith("runtime_error:"):
            raise RuleError(verdict.reason if _FAILURE.fullmatch(verdict.reason) else "runtime_error")
        return verdict, identity

    def _rule(self, verdict: hooks.Verdict) -> str | None:
        """The verdict's code, unless the policy made it up from what it was shown."""
        codes = (verdict.reason, *(warning.reason for warning in verdict.warnings))
        return next((c for c in codes if c and (c in self.rule_ids or _CEDARS_OWN.fullmatch(c))), None)


def _surroundings(question: ToolCall | RunInput) -> dict[str, Any]:
    """What is absent is left out, since Cedar has no null."""
    counters = question.counters
    ours: dict[str, object] = {
        "run_id": question.run_id,
        "session_id": question.session_id,
        "denials": counters.denials,
        "by_tool": dict(counters.by_tool),
    }
    if isinstance(question, ToolCall):
        ours |= {"call_id": question.call_id, "occurrence_id": question.occurrence_id}
    else:
        ours["user_message"] = question.user_message
    try:
        ours["facts"] = JsonConverter().convert(question.facts) or None
    except Unjudgeable as error:
        raise RuleError("acs:facts", str(error)) from None
    people = {"tenant": question.tenant, "actor": question.user}
    return {
        "timestamp": timestamp(question.now),
        "budgets": {"tool_call_count": counters.calls},
        "extensions": {"maf_audit": {key: value for key, value in ours.items() if value is not None}},
        **{key: {"id": name} for key, name in people.items() if name},
    }


def _identity(context: dict[str, Any]) -> str:
    try:
        return hooks.context_identity(context)
    except Exception:  # such as an integer beyond 2**53; the engine's message would quote it
        raise RuleError("host_error:context_invalid") from None


def _transformed(arguments: dict[str, Any], transform: hooks.Transform) -> dict[str, Any]:
    try:
        changed = apply(arguments, transform.path, transform.value)
    except PathError as error:
        raise RuleError(error.host_error.value) from None
    if not isinstance(changed, dict):
        raise RuleError("host_error:transform_invalid")
    return changed


def _restored(changed: dict[str, Any], shown: dict[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """`changed`, with each argument that the policy left alone as MAF validated it, and not as JSON."""
    same = hooks.canonical_json
    return {
        name: typed[name] if name in shown and same(shown[name]) == same(value) else value
        for name, value in changed.items()
    }


def _reason(what: str, rule: str | None) -> str:
    """Our own words. The engine's message is free text, and may quote the call."""
    return FixedReason(f"The policy {what}" + (f": {rule}" if rule else ""))

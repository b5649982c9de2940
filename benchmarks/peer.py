"""The peer: the Agent Governance Toolkit's adapter, with its file log. It neither flushes nor makes spans."""

import warnings

warnings.filterwarnings("ignore", ".*uses built-in sample rules")
with warnings.catch_warnings(action="ignore"):  # AGT warns about its own modules as it imports them
    from agent_os.integrations.base import GovernancePolicy
    from agent_os.integrations.maf_adapter import create_governance_middleware
    from agentmesh.governance import AuditLog, FileAuditSink, HashChainVerifier
    from agt.policies.runtime import AgtRuntime

_KEY = b"a key for benchmarks"
_MANIFEST = """\
agent_control_specification_version: 0.3.1-beta
policies:
  everything: {type: custom, adapter: benchmark}
intervention_points:
  input:
    policy_target: $.input
    policy: {id: everything}
  pre_tool_call:
    policy_target: $.tool_call.args
    policy: {id: everything}
"""


class _AllowAll:
    """The cheapest policy that the engine can have. Its own default starts an `opa` process."""

    def evaluate(self, invocation):
        return {"decision": "allow"}


def allow_list(path):
    return _middleware(path, allowed_tools=["refund"])


def policy_engine(path):
    manifest = path.with_suffix(".yaml")
    manifest.write_text(_MANIFEST)
    runtime = AgtRuntime(manifest, policy_dispatcher=_AllowAll())
    return _middleware(path, policy=GovernancePolicy(max_tool_calls=10**9), _runtime=runtime)


def _middleware(path, **settings):
    log = AuditLog(sink=FileAuditSink(path, _KEY))
    return create_governance_middleware(audit_log=log, enable_rogue_detection=False, **settings)


def verifies(path):
    return HashChainVerifier().verify_file(path, _KEY)[0]

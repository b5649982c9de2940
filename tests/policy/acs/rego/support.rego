package support

import rego.v1

amount := input.policy_target.value.amount

run_input := {"decision": "deny", "reason": "injection"} if {
	contains(input.policy_target.value.content, "ignore previous")
} else := {"decision": "allow"}

tool_call := {"decision": "deny", "reason": "budget"} if {
	input.snapshot.budgets.tool_call_count >= 2
} else := {"decision": "deny", "reason": "marked_call"} if {
	input.snapshot.tool_call.id == "call:Marked/7=="
} else := {"decision": "deny", "reason": "too_large", "message": "See https://wiki.example/refunds"} if {
	amount > 1000
} else := {"decision": "escalate", "reason": "large"} if {
	amount > 100
} else := {"decision": "transform", "reason": "cap", "transform": {"path": "$target.amount", "value": 50}} if {
	amount > 50
} else := {"decision": "allow"}

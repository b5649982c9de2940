permit (principal, action == Action::"input", resource);

@id("injection")
forbid (principal, action == Action::"input", resource)
when { context.target.content like "*ignore previous*" };

// Under `envelope`, where ACS's stock policies look.
@id("budget")
forbid (principal, action, resource == Tool::"refund")
when { context.envelope.budgets.tool_call_count >= 2 };

@id("marked_call")
forbid (principal, action, resource == Tool::"refund")
when { context.tool_call.id == "call:Marked/7==" };

@id("too_large")
forbid (principal, action, resource == Tool::"refund")
when { context.target.amount > 1000 };

@advice("{\"verdict\": \"escalate\", \"reason\": \"large\", \"message\": \"See https://wiki.example/refunds\"}")
permit (principal, action, resource == Tool::"refund")
when { context.target.amount > 100 };

@advice("{\"verdict\": \"transform\", \"reason\": \"cap\", \"transform\": {\"path\": \"$target.amount\", \"value\": 50}}")
permit (principal, action, resource == Tool::"refund")
when { context.target.amount > 50 && context.target.amount <= 100 };

permit (principal, action, resource == Tool::"refund")
when { context.target.amount <= 50 };

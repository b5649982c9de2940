default: deny
rules:
  - id: small-refunds
    tools: refund
    when: arguments.amount <= 100
    decision: allow

  - id: large-refunds
    tools: refund
    decision: require_approval
    reason: A person reviews refunds over 100

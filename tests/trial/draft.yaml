default: deny

record:  # as in the policy that was in force
  - {tools: "*", sealed: "*", facts: "*"}

rules:
  # --- Agent billing ---

  # pay: 1 call ran, 1 that the observed policy would have denied.
  - id: allow-pay
    tools: pay
    when: arguments.amount >= 0 && arguments.amount <= 7
    decision: allow

  # --- Agent support ---

  # refund: 5 calls ran, 5 that the observed policy would have denied.
  - id: allow-refund
    tools: refund
    when: |
      arguments.amount >= 0 && arguments.amount <= 42
      && arguments.currency in ["EUR", "USD"]
      && (!has(arguments.limit) || arguments.limit == null || arguments.limit >= 0 && arguments.limit <= 3)
    decision: allow

# Offered to billing and never used, so denied: wire

# Offered to support and never used, so denied: wire

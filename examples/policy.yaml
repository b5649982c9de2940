default: deny
limits:
  - id: no-repeats  # a model in a loop asks for one refund again and again
    tools: refund
    per: [identity.run_id, arguments]
    window: 1h
    max: 1
    reason: That refund has been made already

  - id: daily-refunds
    tools: refund
    sum: arguments.amount
    window: 24h
    max: 20000

rules:
  - id: small-refunds
    tools: refund
    when: arguments.amount <= 100
    decision: allow

  - id: large-refunds
    tools: refund
    decision: require_approval
    reason: A person reviews refunds over 100

"""Halts and limits: what the log enforces across a fleet, in the transaction that records a start."""

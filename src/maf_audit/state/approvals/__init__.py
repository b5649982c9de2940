"""Approval requests: the table of their states, and the answers that move them through it."""

"""Approval requests: the table of their states, and the service that moves them through it."""

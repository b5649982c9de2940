"""What a reviewer does with a log: open it, verify it, prove a call, tell its story."""

"""Deciding and recording each call, with no knowledge of MAF. Start at `govern`, in gate.py."""

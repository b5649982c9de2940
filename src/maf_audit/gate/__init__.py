"""Deciding and recording each call, with no knowledge of MAF. Start reading at `gate.govern`."""

"""Turning MAF's callbacks into calls for the gate, and the gate's outcomes into what MAF expects."""

"""Checking the evidence. `review.verify` is the way in."""

"""State is a fold over records. Each kind has a module, and `commit` is the one loop that changes them."""

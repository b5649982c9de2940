"""Pure values and the rules between them. Nothing in this package does I/O."""

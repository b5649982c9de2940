"""The mathematics and formats of a transparency log: tree, signed notes and proofs. No I/O."""

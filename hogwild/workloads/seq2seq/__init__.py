"""Sequence to sequence: a pointer-generator, and the learners that description length compares."""

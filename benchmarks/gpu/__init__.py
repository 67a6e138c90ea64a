"""Training on one GPU, beside TRL. `__main__` is the command, and docs/benchmarks.md has the method."""

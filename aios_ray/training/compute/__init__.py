"""The forward pass: from a micro-batch to the log-probability of each of its labels."""

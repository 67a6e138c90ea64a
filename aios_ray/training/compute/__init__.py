"""One pass through the model: from a micro-batch to the log-probability of each of its labels."""

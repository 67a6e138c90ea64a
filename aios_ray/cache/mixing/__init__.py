"""Which rows of the shards a dataset takes: the length rule, limits, the hold-out and amounts."""

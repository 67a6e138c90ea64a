"""Which rows of the shards a dataset takes: the length rule, limits, the hold-out and amounts.

Start with `selection.py`, which selects the rows of one shard, for builders and readers alike. `mixer.py`
decides each shard's part from the `shard_stats.py` of a whole source, and `holdout.py` picks the `eval` rows.
"""

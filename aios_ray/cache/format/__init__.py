"""What the cache stores, and under which names.

Start with `keys.py` (the names) and `manifest.py` (a dataset). `shard.py` and `bundles.py` store tokens and
tokenizers, `checksums.py` shows damage, and `sentinel.py` checks that a worker sees the driver's storage.
"""

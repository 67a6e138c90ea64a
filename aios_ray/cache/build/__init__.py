"""Building a dataset on a cache miss. Start with `builder.py`."""

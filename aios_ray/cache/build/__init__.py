"""Building a dataset on a cache miss.

Start with `builder.py`. It takes a `request.py`, has `sharding.py` run `tokenize_task.py` on each piece, and
adds the `statistics.py` and the `audit.py`. `leases.py` keeps builders and `gc` out of each other's way.
`explain.py` says why a request is a miss, and `forecast.py` what it will cost.
"""

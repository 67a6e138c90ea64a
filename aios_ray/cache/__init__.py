"""The two-level cache: shards by recipe and piece, and datasets that select rows from them."""

"""What the cache stores, and under which names: keys, shards, manifests and tokenizer bundles."""

"""Listing, verifying, repairing and removing what the cache holds."""

"""Listing the files under a folder: on disk, in a bucket or on the Hub. `base.Tree` is the interface."""

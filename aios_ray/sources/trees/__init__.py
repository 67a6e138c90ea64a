"""The files under a folder: on disk, in an object store or on the Hub."""

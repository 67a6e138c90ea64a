"""Trying the fast paths on the real model at start-up. One that changes the result is not used.

All workers make the same passes and take the same decisions, as FSDP needs.
"""

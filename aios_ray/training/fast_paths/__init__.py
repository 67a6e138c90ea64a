"""Trying the fast paths on the real model at start-up. One that changes the result is not used.

All ranks make the same forward and backward passes and take the same decisions, as FSDP needs.
"""

"""For test clusters. Ray starts many interpreters, and the collector slows each one's start by a third."""

import gc

gc.set_threshold(100_000)

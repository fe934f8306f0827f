"""Runs in each process that a test starts. Collecting garbage would take a fifth of its time."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)

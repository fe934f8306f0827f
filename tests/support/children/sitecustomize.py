"""Runs in each process that a test starts. Collecting garbage would take a tenth of its time."""

import gc

gc.set_threshold(200_000)

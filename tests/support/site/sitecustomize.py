"""Flower and Ray start some twenty Pythons for a run, and the collector slows each start."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)

"""Loaded by each Python that a test starts on the host. At the usual threshold, a fifth of their time is collection."""

import gc

gc.set_threshold(100_000)

"""Importing this turns the disk cache of compiled code off, unless ANN_ACCEL_CACHE_DIR is set.

Benchmarks then leave the user's cache alone, and a cold call is cold on every run.
"""

import os

os.environ.setdefault("ANN_ACCEL_CACHE_DIR", "off")

"""Timing on a noisy machine: contenders take turns, and ratios are taken round by round."""

import time

import no_cache  # noqa: F401
import numpy as np

SETTLE_SECONDS = 0.15  # The last contender's idle threads spin for a while before they sleep.


def alternate(calls, rounds, settle=True):
    """Return each named call's seconds in every round, and its last result."""
    seconds, results = {name: [] for name in calls}, {}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS * settle)
            start = time.perf_counter()
            results[name] = call()
            seconds[name].append(time.perf_counter() - start)
    return {name: np.array(times) for name, times in seconds.items()}, results


def speedup(seconds, peer):
    return float(np.median(seconds[peer] / seconds["ann_accel"]))

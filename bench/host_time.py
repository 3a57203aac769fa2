"""Measure the host's share of a CUDA fit, on the simulator with the card's work skipped.

Run it with `.simulator/venv/bin/python`, which `tests/run --simulate-gpu` builds. Each figure is
the difference between a long fit and a short one, so set-up does not count. The simulator's calls
are cheaper than a real driver's, and none of this says how fast a card is.
"""

import os
import subprocess
import sys
import time
import warnings
from unittest import mock

import host_gpu
import no_cache  # noqa: F401
import numpy as np
from sklearn.base import clone

from ann_accel import MLPClassifier, MLPRegressor, Perceptron, RNNClassifier, TabularClassifier

SHORT, LONG, ROUNDS = 2, 22, 7
ON_CARD = {"backend": "cuda", "random_state": 0}
PATIENT = ON_CARD | {"n_iter_no_change": LONG + 1}
EARLY = PATIENT | {"early_stopping": True}
# Each case's model, the shape of its X, and the rows in its step.
CASES = {
    "784-100-10": (MLPClassifier(**PATIENT), (60_000, 784), 200),
    "784-100-10, early stopping": (MLPClassifier(**EARLY), (60_000, 784), 200),
    "784-1024-1024-10, early stopping": (MLPClassifier((1024,) * 2, **EARLY), (60_000, 784), 200),
    "20-100-1, early stopping": (MLPRegressor(**EARLY), (60_000, 20), 200),
    "20-100-10, 4 million rows": (MLPClassifier(**PATIENT), (4_000_000, 20), 200),
    "64-100-10, 5,000 rows": (MLPClassifier(**PATIENT), (5_000, 64), 200),
    "64-100-10, 16 members, early stopping": (
        MLPClassifier(**EARLY, n_ensemble=16),
        (60_000, 64),
        200,
    ),
    "recurrent, early stopping": (RNNClassifier(**EARLY), (20_000, 16, 12), 32),
    "perceptron, early stopping": (Perceptron(**EARLY), (60_000, 64), 1),
}
FIRST_FITS = {
    "784-100-10": (MLPClassifier(**ON_CARD), (400, 784)),
    "784-100-10, early stopping": (MLPClassifier(**EARLY), (400, 784)),
    "784-256-128-10, early stopping": (MLPClassifier((256, 128), **EARLY), (400, 784)),
    "64-100-10, 4 members, early stopping": (MLPClassifier(**EARLY, n_ensemble=4), (400, 64)),
    "recurrent, early stopping": (RNNClassifier(**EARLY), (100, 16, 12)),
    "perceptron, early stopping": (Perceptron(**EARLY), (400, 64)),
    "table of 12 columns": (TabularClassifier(**ON_CARD), (400, 12)),
}


def data(shape):
    random = np.random.default_rng(0)
    return random.standard_normal(shape, np.float32), random.integers(10, size=shape[0])


def measured(model, epochs, X, y):
    """Return a fit's seconds, waits, bytes downloaded and bytes uploaded."""
    card = host_gpu.card
    with card.skipping_work():
        card.clear()
        start = time.perf_counter()
        clone(model).set_params(max_iter=epochs).fit(X, y)
        seconds = time.perf_counter() - start
    return np.array([seconds, card.counts()["waits"], sum(card.downloads), sum(card.uploads)])


def report_epochs(name):
    model, shape, batch = CASES[name]
    X, y = data(shape)
    measured(model, SHORT, X, y)
    differences = [
        measured(model, LONG, X, y) - measured(model, SHORT, X, y) for _ in range(ROUNDS)
    ]
    seconds, waits, down, up = np.median(differences, axis=0) / (LONG - SHORT)
    rows = len(X) * (1 - model.validation_fraction * model.early_stopping)
    steps = rows / batch * getattr(model, "n_ensemble", 1)
    cells = f"{seconds / steps * 1e6:.2f} µs | {waits:g} | {up / 1e3:,.0f} | {down / 1e3:,.1f}"
    print(f"| {name} | {cells} |", flush=True)


def report_first_fit(name):
    model, shape = FIRST_FITS[name]
    with host_gpu.card.using_nvrtc():
        model.set_params(max_iter=2).fit(*data(shape))
    seconds = [each.seconds for each in host_gpu.compiled]
    print(f"| {name} | {len(seconds)} | {sum(seconds):.2f} s |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        report_first_fit(sys.argv[1])
        sys.exit()
    print("| first fit | modules | in NVRTC |\n|---|---|---|", flush=True)
    for name in FIRST_FITS:  # Each has a new process, and NVRTC's own cache is off.
        environment = os.environ | {"CUDA_CACHE_DISABLE": "1"}
        subprocess.run([sys.executable, __file__, name], env=environment, check=True)
    print("\n| fit | host time a step | waits an epoch | kB up | kB down |\n" + "|---" * 5 + "|")
    # With the work skipped, no program could pass the check of its first use.
    with mock.patch("ann_accel.backends.cuda.checks.verify"):
        for name in CASES:
            report_epochs(name)

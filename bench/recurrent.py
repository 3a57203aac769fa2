"""Time RNNClassifier against PyTorch and JAX, and forecast air pollution with RNNRegressor."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from recurrent_peers import MODELS
from sequence_data import pollution, synthetic, vowels
from sklearn.metrics import root_mean_squared_error
from timing import alternate, speedup

from ann_accel import RNNRegressor

# sequences, shortest, longest, features, units, batch, epochs
SYNTHETIC = [
    (4000, 50, 50, 8, 32, 64, 20),
    (1500, 20, 200, 30, 100, 16, 4),
    (2000, 28, 28, 28, 256, 128, 8),
    (3000, 10, 10, 1, 10, 200, 200),
]


def race(name, train, test, *settings):
    calls = {who: partial(make(*settings).fit, *train) for who, make in MODELS.items()}
    alternate(calls, 1)
    seconds, models = alternate(calls, 5)
    scores = ", ".join(f"{np.mean(m.predict(test[0]) == test[1]):.1%}" for m in models.values())
    ratios = " | ".join(f"{speedup(seconds, peer):.1f}x" for peer in ("torch", "jax"))
    print(f"| {name} | {np.median(seconds['ann_accel']):.3f} s | {ratios} | {scores} |", flush=True)


def forecast(folder):
    print("\n| hours ahead | RMSE | repeating the last value |\n|---|---|---|")
    for ahead in (1, 6, 24):
        X, y = pollution(folder, 24, ahead)
        past, future = slice(len(y) * 4 // 5), slice(len(y) * 4 // 5, None)
        options = {"missing": "median", "standardize": True, "early_stopping": True}
        model = RNNRegressor((32,), random_state=0, **options).fit(X[past], y[past])
        guesses = (model.predict(X[future]), X[future, -1, 0])
        errors = " | ".join(f"{root_mean_squared_error(y[future], g):.1f}" for g in guesses)
        print(f"| {ahead} | {errors} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="with the files of sequence_data.py")
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore")
    print("| data, units/batch | our fit | torch | jax | accuracy: ours, torch, jax |")
    print("|---" * 5 + "|")
    if folder:
        train, test = (vowels(folder, part) for part in ("TRAIN", "TEST"))
        mean, spread = (f(np.concatenate(train[0]), axis=0) for f in (np.mean, np.std))
        train, test = (([(x - mean) / spread for x in X], y) for X, y in (train, test))
        race("JapaneseVowels, 64/32", train, test, 64, 32, 100)
    for *shape, units, batch, epochs in SYNTHETIC:
        steps = "-".join(map(str, sorted({*shape[1:3]})))
        data = synthetic(*shape)
        race(f"{steps} steps of {shape[3]}, {units}/{batch}", data, data, units, batch, epochs)
    if folder:
        forecast(folder)

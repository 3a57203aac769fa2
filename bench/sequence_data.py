"""Synthetic sequences, and two real sets from a folder that holds their files. Both are from UCI.

JapaneseVowels is by Kudo, Toyama and Shimbo, and beijing_pm25 by Liang and others.
"""

import gzip

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

WEATHER = ["pm2.5", "DEWP", "TEMP", "PRES", "Iws", "Is", "Ir"]


def synthetic(n, shortest, longest, features):
    random = np.random.default_rng(0)
    lengths = random.integers(shortest, longest + 1, n)
    X = [random.standard_normal((length, features), np.float32) for length in lengths]
    return X, np.array([x[-3:, 0].sum() > 0 for x in X], int)


def vowels(folder, part):
    """Return a list of (steps, 12) arrays, and each one's speaker."""
    with gzip.open(folder / f"JapaneseVowels_{part}.ts.gz", "rt") as file:
        rows = [line.strip().split(":") for line in file if line.strip() and line[0] not in "#@"]
    X = [np.array([channel.split(",") for channel in row[:-1]], np.float32).T for row in rows]
    return X, np.array([int(row[-1]) - 1 for row in rows])


def pollution(folder, hours, ahead):
    """Return windows of so many hours, with their gaps, and the pollution `ahead` hours later."""
    table = pd.read_csv(folder / "beijing_pm25.csv.gz")
    values = pd.concat([table[WEATHER], pd.get_dummies(table["cbwd"])], axis=1).to_numpy(np.float32)
    X = sliding_window_view(values[:-ahead], hours, axis=0).transpose(0, 2, 1)
    y = values[hours - 1 + ahead :, 0]
    known = ~np.isnan(y) & ~np.isnan(X[:, -1, 0])  # Repeating the last value needs one.
    return X[known], y[known]

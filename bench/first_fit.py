"""Time the first call of a new process, with any compilation, against scikit-learn's.

Imports are not timed, except for those that the call itself makes. The contenders take turns:
ann_accel with an empty disk cache, ann_accel with the cache that this filled, and scikit-learn.
"""

import argparse
import compileall
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from sklearn import datasets, neural_network, preprocessing

import ann_accel

SCRIPT = """
import pickle, sys, time
with open(sys.argv[1], "rb") as file:
    model, X, y = pickle.load(file)
start = time.perf_counter()
model.{call}
print(time.perf_counter() - start)
"""
CALLS = ("predict(X)", "score(X, y)", "partial_fit(X, y)")
LOADED = [(64, 100, 10), (784, 256, 128, 10)]
LOADED_ROWS = (1, 1_000, 30_000)
TRAINED_ROWS, TRAINED_EPOCHS = 20_000, 10

# Layers, rows and settings of fits that take scikit-learn about half a second.
HALF_SECOND = [
    ((64, 100, 10), 10_000, {"max_iter": 12}),
    ((64, 100, 10), 100_000, {"max_iter": 1}),
    ((20, 64, 64, 3), 10_000, {"max_iter": 4, "batch_size": 32}),
    ((10, 16, 2), 5_000, {"max_iter": 80}),
    ((54, 128, 128, 7), 10_000, {"max_iter": 5, "batch_size": 256}),
    ((30, 32, 32, 32, 3), 10_000, {"max_iter": 16}),
    ((784, 256, 128, 10), 5_000, {"max_iter": 1, "batch_size": 128}),
]


def synthetic(rows, features, classes=3):
    informative = min(features - 2, 10)
    return datasets.make_classification(
        rows, features, n_informative=informative, n_classes=classes, random_state=0
    )


def models(**settings):
    return [lib.MLPClassifier(random_state=0, **settings) for lib in (ann_accel, neural_network)]


def name_of(layers):
    return "-".join(map(str, layers))


def loaded_cases():
    for layers in LOADED:
        X, y = synthetic(max(TRAINED_ROWS, *LOADED_ROWS), layers[0], layers[-1])
        pair = models(hidden_layer_sizes=layers[1:-1], max_iter=TRAINED_EPOCHS)
        for model in pair:
            model.fit(X[:TRAINED_ROWS], y[:TRAINED_ROWS])
        for call in CALLS:
            for rows in LOADED_ROWS:
                name = f"`{call.partition('(')[0]}`, {name_of(layers)}, {rows:,} rows"
                yield name, pair, (X[:rows], y[:rows]), call


def half_second_cases():
    for layers, rows, settings in HALF_SECOND:
        pair = models(hidden_layer_sizes=layers[1:-1], n_iter_no_change=100, **settings)
        name = f"{name_of(layers)}, {rows:,} rows, max_iter={settings['max_iter']}"
        yield name, pair, synthetic(rows, layers[0], layers[-1]), "fit(X, y)"


def default_cases():
    iris, digits = datasets.load_iris(return_X_y=True), datasets.load_digits(return_X_y=True)
    lbfgs, stopping = {"solver": "lbfgs"}, {"early_stopping": True}
    easy = {rows: datasets.make_blobs(rows, 20, random_state=0) for rows in (3_000, 8_000, 25_000)}
    for name, (X, y), settings in [
        ("iris", iris, {}),
        ("iris, L-BFGS", iris, lbfgs),
        ("breast cancer", datasets.load_breast_cancer(return_X_y=True), {}),
        ("digits", digits, {}),
        ("digits, early stopping", digits, stopping),
        ("digits, L-BFGS", digits, lbfgs),
        *((f"{rows:,} x 20, easy", data, {}) for rows, data in easy.items()),
        ("8,000 x 20, easy, L-BFGS", easy[8_000], lbfgs),
        ("1,000 x 20", synthetic(1_000, 20), {}),
        ("10,000 x 50, 5 epochs", synthetic(10_000, 50), {"max_iter": 5}),
        ("10,000 x 50, early stopping", synthetic(10_000, 50), stopping),
        ("100,000 x 50, 3 epochs", synthetic(100_000, 50), {"max_iter": 3}),
    ]:
        yield name, models(**settings), (preprocessing.scale(X), y), "fit(X, y)"


def compiling_cases():
    """Compiled calls with next to no work, which bound the cost of compiling."""
    data = synthetic(400, 64, 10)
    for depth in range(4):
        layers = (64, *(100, 64, 48)[:depth], 10)
        pair = models(hidden_layer_sizes=layers[1:-1], max_iter=1)
        pair[0].set_params(jit=True)
        yield f"`fit`, {name_of(layers)}", pair, data, "fit(X, y)"
        yield f"`predict`, {name_of(layers)}", [m.fit(*data) for m in pair], data, "predict(X)"


TABLES = {
    "loaded": loaded_cases,
    "half-second": half_second_cases,
    "defaults": default_cases,
    "compiling": compiling_cases,
}


def first_call(path, call, cache):
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT.format(call=call), path]
    return float(subprocess.check_output(command, env=os.environ | {"ANN_ACCEL_CACHE_DIR": cache}))


def race(pair, data, call, rounds):
    """Return each round's seconds with an empty cache, with a full one, and for scikit-learn."""
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = paths = [Path(folder, name) for name in ("ours", "theirs")]
        for path, model in zip(paths, pair, strict=True):
            path.write_bytes(pickle.dumps((model, *data)))
        caches = [f"{folder}/cache{i}" for i in range(rounds)]
        return np.array([[first_call(p, call, c) for p in (ours, ours, theirs)] for c in caches])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jit", action="store_true", help="time jit=True instead of the default")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["ANN_ACCEL_CACHE_DIR"] = "off"  # for the fits that make the models to be loaded
    compileall.compile_dir(Path(ann_accel.__file__).parent, quiet=1)  # as installing would
    for table in options.tables:
        print(f"\n| {table} | scikit-learn | empty cache | full cache |\n|---|---|---|---|")
        for name, pair, data, call in TABLES[table]():
            if options.jit:
                pair[0].set_params(jit=True)
            seconds = race(pair, data, call, options.rounds)
            *ours, theirs = np.median(seconds, axis=0) * 1e3
            ratios = np.median(seconds[:, 2:] / seconds[:, :2], axis=0)
            cells = [f"{ms:.1f} ms, {ratio:.2f}x" for ms, ratio in zip(ours, ratios, strict=True)]
            print(f"| {name} | {theirs:.1f} ms | {' | '.join(cells)} |", flush=True)

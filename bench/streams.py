"""Time and weigh fits on data on disk. Give it a folder with 14 GB of room, or --small."""

import argparse
import multiprocessing
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
from timing import alternate, speedup
from workloads import Workload

from ann_accel import MLPClassifier

LAYERS, ROWS = (54, 128, 128, 7), 2_000_000


def fit(X, y, epochs=1, **settings):
    settings = {"batch_size": 256, "max_iter": epochs, "random_state": 0} | settings
    with warnings.catch_warnings(action="ignore"):
        return MLPClassifier(LAYERS[1:-1], **settings).fit(X, y)


def write(folder, X, y, copies=1, parquet=True):
    """Write .npy files, and one Parquet file with pyarrow's defaults."""
    for name, array in (("X", X), ("y", y)):
        shape = (copies * len(array), *array.shape[1:])
        file = np.lib.format.open_memmap(folder / f"{name}.npy", "w+", array.dtype, shape)
        file.reshape(copies, *array.shape)[...] = array
        file.flush()
    if parquet:
        table = pa.table({f"x{i}": column for i, column in enumerate(X.T)} | {"label": y})
        with pyarrow.parquet.ParquetWriter(folder / "data.parquet", table.schema) as writer:
            for _ in range(copies):
                writer.write_table(table)


def opened(folder, kind):
    if kind == "Parquet":
        return pyarrow.dataset.dataset(folder / "data.parquet"), "label"
    return [np.load(folder / f"{name}.npy", mmap_mode="r") for name in "Xy"]


def speed(folder, X, y):
    write(folder, X, y)
    print("| epochs | in memory | .npy | Parquet |\n|---|---|---|---|")
    for epochs in (1, 3, 10):
        calls = {"ann_accel": partial(fit, X, y, epochs)}
        for kind in (".npy", "Parquet"):
            calls[kind] = partial(fit, *opened(folder, kind), epochs, max_memory=256 << 20)
        seconds, _ = alternate(calls, 5 if epochs < 10 else 3)
        shares = " | ".join(f"{1 / speedup(seconds, kind):.0%}" for kind in (".npy", "Parquet"))
        print(f"| {epochs} | {np.median(seconds['ann_accel']):.1f} s | {shares} |", flush=True)


def sorted_file(folder, X, y):
    order, test = np.argsort(y[:-100_000], kind="stable"), (X[-100_000:], y[-100_000:])
    write(folder, X[order], y[order])
    print("\n| sorted by label, 20 times the budget | accuracy |\n|---|---|")
    print(f"| shuffled in memory | {fit(X[order], y[order], 2).score(*test):.2%} |")
    for kind in (".npy", "Parquet"):
        model = fit(*opened(folder, kind), 2, max_memory=X[order].nbytes // 20)
        with warnings.catch_warnings(action="ignore"):
            print(f"| {kind} | {model.score(*test):.2%} |", flush=True)


def weighed(folder, kind):
    """Return the seconds and the peak anonymous memory of a fit, and of scoring all the rows."""
    peak, process, done = [0], psutil.Process(), threading.Event()

    def watch():
        while not done.wait(0.02):
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    model = fit(*opened(folder, kind), max_memory=512 << 20, early_stopping=True, standardize=True)
    seconds = time.perf_counter() - start
    model.score(*opened(folder, kind))
    done.set()
    return seconds, peak[0]


def scale(folder, X, y, most):
    print("\n| data | rows | one epoch | peak anonymous memory |\n|---|---|---|---|")
    for kind, copies in [(".npy", most // 10), (".npy", most), ("Parquet", most // 10)]:
        write(folder, X, y, copies, parquet=kind == "Parquet")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, peak = pool.apply(weighed, (folder, kind))
        size = f"{copies * X.nbytes / 1e9:.1f} GB"
        print(
            f"| {kind}, {size} | {copies * len(X):,} | {seconds:.1f} s | {peak / 1e6:.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--small", action="store_true", help="leave out the large files")
    options, (X, y) = parser.parse_args(), Workload(LAYERS, 256, ROWS, 1).data()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        fit(X[:100_000], y[:100_000], jit=True)
        speed(Path(name), X, y)
        sorted_file(Path(name), X, y)
        if not options.small:
            scale(Path(name), X, y, most=30)

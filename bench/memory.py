"""Measure the peak memory that calls allocate beyond the data, as the rows grow."""

import tracemalloc
import warnings

import no_cache  # noqa: F401
import numpy as np
import sklearn.neural_network

import ann_accel

SIZES = (200_000, 2_000_000)


def peak(call, *arguments):
    tracemalloc.start()
    call(*arguments)
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return allocated


def measure(library, method, dtype, classes, **settings):
    random, model = np.random.default_rng(0), library.MLPClassifier(max_iter=1, **settings)
    peaks = []
    for rows in SIZES:
        X, y = (
            random.integers(2, size=(rows, 64), dtype="u1").astype(dtype),
            np.arange(rows) % classes,
        )
        arguments = (X, y) if method == "fit" else (X,)
        model.fit(X, y).predict(X)  # Compilation is not what is measured.
        peaks.append(peak(getattr(model, method), *arguments))
    return f"{peaks[1] / 1e6:.0f} MB, {(peaks[1] - peaks[0]) / (SIZES[1] - SIZES[0]):.0f} B a row"


CASES = {
    "fit, float32": ("fit", "float32", 10, {}),
    "fit, uint8, 100 classes": ("fit", "uint8", 100, {}),
    "fit, L-BFGS": ("fit", "float32", 10, {"solver": "lbfgs"}),
    "fit, early stopping": ("fit", "float32", 10, {"early_stopping": True}),
    "predict, result included": ("predict", "float32", 10, {}),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| call | ann_accel | scikit-learn |\n|---|---|---|")
    for name, (*case, settings) in CASES.items():
        cells = [measure(lib, *case, **settings) for lib in (ann_accel, sklearn.neural_network)]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)

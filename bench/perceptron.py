"""Time Perceptron against scikit-learn's. Each fit is ten epochs, so that both do equal work."""

import warnings
from functools import partial

import numpy as np
import scipy.sparse
import sklearn.linear_model
from sklearn.datasets import make_classification
from timing import alternate, speedup

import ann_accel


def dense(classes, rows=100_000):
    return make_classification(rows, 100, n_informative=30, n_classes=classes, random_state=0)


def wide(classes):
    random = np.random.default_rng(0)
    X = scipy.sparse.random_array((100_000, 100_000), density=5e-4, format="csr", rng=random)
    return X, (X @ random.standard_normal((X.shape[1], classes))).argmax(axis=1)


def fit(library, X, y, **settings):
    return partial(library.Perceptron(max_iter=10, tol=None, **settings).fit, X, y)


def repeated(library, X, y, method, rows):
    call = getattr(fit(library, X[:1000], y[:1000])(), method)
    arguments = (X[:rows], y[:rows]) if method == "partial_fit" else (X[:rows],)
    return lambda: [call(*arguments) for _ in range(max(1, 3000 // (rows + 30)))]


CASES = {
    "fit, 100,000 x 100": (dense, fit),
    "the same, unshuffled": (dense, partial(fit, shuffle=False)),
    "the same, elastic net": (dense, partial(fit, penalty="elasticnet")),
    "fit, 100,000 x 100,000 with 50 entries a row": (wide, fit),
    "fit, 200 x 100": (partial(dense, rows=200), fit),
    "partial_fit, 1 row": (dense, partial(repeated, method="partial_fit", rows=1)),
    "partial_fit, 100 sparse rows": (wide, partial(repeated, method="partial_fit", rows=100)),
    "predict, 1 row": (dense, partial(repeated, method="predict", rows=1)),
    "predict, 100,000 rows": (dense, partial(repeated, method="predict", rows=100_000)),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| call | two classes | ten classes |\n|---|---|---|")
    for name, (data, case) in CASES.items():
        ratios = []
        for X, y in (data(2), data(10)):
            calls = {"ann_accel": case(ann_accel, X, y), "peer": case(sklearn.linear_model, X, y)}
            calls["ann_accel"]()
            ratios.append(f"{speedup(alternate(calls, 5)[0], 'peer'):.1f}x")
        print(f"| {name} | {' | '.join(ratios)} |", flush=True)

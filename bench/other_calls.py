"""Time the other solvers, inputs and calls against scikit-learn's, on a 64-100-10 network."""

import warnings
from functools import partial

import numpy as np
import scipy.sparse
import sklearn.neural_network
from timing import alternate, speedup
from workloads import Workload

import ann_accel

X, y = Workload((64, 100, 10), 200, 1_000_000, 1).data()
ROWS = 100_000


def fit(library, X=X[:ROWS], y=y[:ROWS], weight=None, kind="MLPClassifier", **settings):
    model = getattr(library, kind)(**{"max_iter": 10, "random_state": 0} | settings)
    return partial(model.fit, X, y, weight)


def fitted(library, method, rows, calls=1):
    call = getattr(fit(library)(), method)
    arguments = (X[:rows], y[:rows]) if method == "partial_fit" else (X[:rows],)
    return lambda: [call(*arguments) for _ in range(calls)]


CASES = {
    "fit, float64": partial(fit, X=X[:ROWS].astype(np.float64)),
    "fit, SGD and tanh": partial(fit, solver="sgd", activation="tanh"),
    "fit, L-BFGS": partial(fit, solver="lbfgs"),
    "fit, early stopping": partial(fit, early_stopping=True),
    "fit, sample weights": partial(fit, weight=y[:ROWS] + 1.0),
    "fit, two classes": partial(fit, y=y[:ROWS] > 4),
    "fit, regression": partial(fit, kind="MLPRegressor"),
    "fit, column-major X": partial(fit, X=np.asfortranarray(X[:ROWS])),
    "fit, CSR with 16% filled": partial(fit, X=scipy.sparse.csr_array(X[:ROWS] * (X[:ROWS] > 1))),
    "partial_fit, 1 row": partial(fitted, method="partial_fit", rows=1, calls=200),
    "partial_fit, 1,000 rows": partial(fitted, method="partial_fit", rows=1000, calls=50),
    "predict, 1 row": partial(fitted, method="predict", rows=1, calls=1000),
    "predict, 1,000 rows": partial(fitted, method="predict", rows=1000, calls=200),
    "predict, 1,000,000 rows": partial(fitted, method="predict", rows=len(X)),
    "predict_proba, 1,000,000 rows": partial(fitted, method="predict_proba", rows=len(X)),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| call | against scikit-learn |\n|---|---|")
    for name, case in CASES.items():
        calls = {"ann_accel": case(ann_accel), "scikit-learn": case(sklearn.neural_network)}
        for _ in range(2):  # A prediction may be compiled only when it is repeated.
            calls["ann_accel"]()
        print(f"| {name} | {speedup(alternate(calls, 3)[0], 'scikit-learn'):.1f}x |", flush=True)

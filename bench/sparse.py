"""Time and weigh a fit on 100,000 CSR columns with 50 entries a row, against scikit-learn's."""

import sys
import tracemalloc
import warnings
from functools import partial

import numpy as np
import scipy.sparse
import sklearn.neural_network
from timing import alternate, speedup

import ann_accel


def fit(library, X, y):
    tracemalloc.start()
    model = library.MLPClassifier(max_iter=1, random_state=0).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return model.coefs_[0], peak


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows, random = int(sys.argv[1]) if sys.argv[1:] else 100_000, np.random.default_rng(0)
    X = scipy.sparse.random_array((rows, 100_000), density=5e-4, format="csr", rng=random)
    y = (X @ random.standard_normal((X.shape[1], 10))).argmax(axis=1)
    print(
        "| dtype | our epoch | ratio | our peak | scikit-learn's | relative error of the weights |"
    )
    print("|---" * 6 + "|")
    for dtype in ("float64", "float32"):
        libraries = {"ann_accel": ann_accel, "peer": sklearn.neural_network}
        calls = {name: partial(fit, each, X.astype(dtype), y) for name, each in libraries.items()}
        seconds, results = alternate(calls, 1)
        (ours, our_peak), (theirs, their_peak) = results.values()
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(
            f"| {dtype} | {seconds['ann_accel'][0]:.1f} s | {speedup(seconds, 'peer'):.1f}x "
            f"| {our_peak / 1e6:.0f} MB | {their_peak / 1e6:.0f} MB | {error:.0e} |",
            flush=True,
        )

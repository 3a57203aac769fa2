"""Time the first `fit` of a new process, compilation included, against scikit-learn's."""

import subprocess
import sys

import numpy as np
from workloads import HEADLINE, workload

ROUNDS = 3
SYNTHETIC = "datasets.make_classification({}, {}, n_informative=10, n_classes=3, random_state=0)"
CASES = {
    "iris": ("datasets.load_iris(return_X_y=True)", ""),
    "iris, L-BFGS": ("datasets.load_iris(return_X_y=True)", "solver='lbfgs'"),
    "breast cancer": ("datasets.load_breast_cancer(return_X_y=True)", ""),
    "digits": ("datasets.load_digits(return_X_y=True)", ""),
    "digits, early stopping": ("datasets.load_digits(return_X_y=True)", "early_stopping=True"),
    "digits, L-BFGS": ("datasets.load_digits(return_X_y=True)", "solver='lbfgs'"),
    "3,000 x 20, easy": ("datasets.make_blobs(3_000, 20, random_state=0)", ""),
    "8,000 x 20, easy": ("datasets.make_blobs(8_000, 20, random_state=0)", ""),
    "25,000 x 20, easy": ("datasets.make_blobs(25_000, 20, random_state=0)", ""),
    "8,000 x 20, easy, L-BFGS": (
        "datasets.make_blobs(8_000, 20, random_state=0)",
        "solver='lbfgs'",
    ),
    "1,000 x 20": (SYNTHETIC.format(1_000, 20), ""),
    "10,000 x 50, 5 epochs": (SYNTHETIC.format(10_000, 50), "max_iter=5"),
    "10,000 x 50, early stopping": (SYNTHETIC.format(10_000, 50), "early_stopping=True"),
    "100,000 x 50, 3 epochs": (SYNTHETIC.format(100_000, 50), "max_iter=3"),
}
SCRIPT = """
import time
from sklearn import datasets, preprocessing
from {library} import MLPClassifier
X, y = {data}
X, model = preprocessing.scale(X), MLPClassifier(random_state=0, {settings})
start = time.perf_counter()
model.fit(X, y)
print(time.perf_counter() - start)
"""


def first_fit(library, data, settings):
    script = SCRIPT.format(library=library, data=data, settings=settings)
    return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", script]))


if __name__ == "__main__":
    print("| data | ann_accel | scikit-learn | ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        libraries = ("ann_accel", "sklearn.neural_network")
        rounds = np.array([[first_fit(lib, *case) for lib in libraries] for _ in range(ROUNDS)])
        (ours, theirs), ratio = np.median(rounds, axis=0), np.median(rounds[:, 1] / rounds[:, 0])
        print(f"| {name} | {ours:.3f} s | {theirs:.3f} s | {ratio:.1f}x |", flush=True)

    print("\n| layers/batch | first compiled fit, of two batches |\n|---|---|")
    for work in map(workload, HEADLINE["cpu"]):
        data = f"datasets.make_blobs({2 * work.batch}, {work.layers[0]}, centers={work.layers[-1]})"
        settings = f"hidden_layer_sizes={work.layers[1:-1]}, batch_size={work.batch}, "
        settings += "max_iter=1, jit=True, precision='float32'"
        seconds = np.median([first_fit("ann_accel", data, settings) for _ in range(ROUNDS)])
        print(f"| {work} | {seconds:.2f} s |")

"""Time fits where speed tends to collapse: in a search, on a busy machine, and late in training."""

import os
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
from peers import final_loss, fit_ours, model_for
from sklearn.model_selection import GridSearchCV
from timing import alternate, speedup
from workloads import Workload

from ann_accel import EpochCallback
from ann_accel.backends.cpu import runner

SMALL = Workload((64, 100, 10), 200, 50_000, 20)
MEDIUM = Workload((784, 256, 128, 10), 128, 10_000, 5)
GRID = {"alpha": [1e-4, 1e-2], "learning_rate_init": [1e-3, 3e-3]}


def median(seconds, name):
    return f"{np.median(seconds[name]):.2f} s"


def search(work):
    def run(name, n_jobs):
        GridSearchCV(model_for(name, work), GRID, cv=3, n_jobs=n_jobs, refit=False).fit(*data)

    data = work.data()
    calls = {"ann_accel": partial(run, "ann_accel", 2), "one job": partial(run, "ann_accel", None)}
    calls["scikit-learn"] = partial(run, "scikit-learn", 2)
    calls["ann_accel"]()
    seconds, _ = alternate(calls, 3)
    times = f"{median(seconds, 'one job')} | {median(seconds, 'ann_accel')}"
    print(
        f"| GridSearchCV, n_jobs=2 | {work} | {times} | {speedup(seconds, 'scikit-learn'):.1f}x |"
    )


@contextmanager
def every_core_busy():
    loop = [sys.executable, "-c", "while True: pass"]
    hogs = [subprocess.Popen(loop) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def avx2():
    return mock.patch.object(runner, "host", partial(narrower, runner.host()))


def narrower(target):
    return target._replace(cpu="haswell", features="+avx,+avx2,+fma")


def under(title, condition, work):
    data = work.data()
    calls = {name: partial(final_loss, name, work, *data) for name in ("ann_accel", "scikit-learn")}
    usual, _ = alternate({"ann_accel": calls["ann_accel"]}, 3)
    with condition():
        seconds, _ = alternate(calls, 3)
    times = f"{median(usual, 'ann_accel')} | {median(seconds, 'ann_accel')}"
    print(f"| {title} | {work} | {times} | {speedup(seconds, 'scikit-learn'):.1f}x |")


def ageing(precision, jit):
    """Half the columns are zero, and the rate is so high that many units die."""
    work = Workload((64, 100, 100, 10), 200, 20_000, 205, precision)
    (X, y), ends = work.data(), []
    X[:, ::2] = 0
    model = model_for("ann_accel", work, jit=jit, learning_rate_init=0.03)
    model.set_callbacks(EpochCallback(lambda _: ends.append(time.perf_counter()))).fit(X, y)
    dead = (model.hidden_activations(X).max(axis=0) == 0).mean()
    early, late = np.median(np.diff(ends)[:5]), np.median(np.diff(ends)[-5:])
    print(f"| {precision} | {jit} | {dead:.0%} | {early * 1e3:.1f} ms | {late * 1e3:.1f} ms |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["PYTHONWARNINGS"] = "ignore"  # for the search's workers
    print("| condition | layers/batch | without it | with it | scikit-learn, with it |")
    print("|---" * 5 + "|")
    for work in (SMALL, MEDIUM):
        fit_ours(work, *work.data())
        search(work)
        under("every core busy", every_core_busy, work)
        under("AVX2 code", avx2, work)
    print(
        "\n| precision | jit | dead units | epochs 2 to 6 | epochs 201 to 205 |\n"
        + "|---" * 5
        + "|"
    )
    for precision in ("float32", "float64"):
        for jit in ("auto", False):
            ageing(precision, jit)

"""Compare the Tabular estimators with boosted trees, all at their default settings.

The argument is a Python file with `NAMES`, `CLASSIFICATION`, and `load(name)`, which returns pandas
objects X_train, X_test, y_train and y_test.
"""

import multiprocessing
import resource
import runpy
import sys
import time
import timeit
import warnings

import no_cache  # noqa: F401
import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error


def ours(classifies, X, X_test):
    from ann_accel import TabularClassifier, TabularRegressor

    return (TabularClassifier if classifies else TabularRegressor)(random_state=0), X, X_test


def catboost(classifies, X, X_test):
    from catboost import CatBoostClassifier, CatBoostRegressor

    words = list(X.select_dtypes(exclude="number"))
    options = {"cat_features": words, "verbose": False, "allow_writing_files": False}
    model = (CatBoostClassifier if classifies else CatBoostRegressor)(**options)
    return model, *(frame.fillna(dict.fromkeys(words, "missing")) for frame in (X, X_test))


def histogram_boosting(classifies, X, X_test):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
    words = dict.fromkeys(X.select_dtypes(exclude="number"), "category")
    return kind(random_state=0), X.astype(words), X_test.astype(words)


def measured(contender, file, name):
    """Return the test error, the fit's seconds, the process's peak bytes and one row's seconds."""
    warnings.simplefilter("ignore")
    tables = runpy.run_path(file)
    (X, X_test, y, y_test), classifies = tables["load"](name), name in tables["CLASSIFICATION"]
    model, X, X_test = contender(classifies, X, X_test)
    start = time.perf_counter()
    model.fit(X, y)
    seconds, row = time.perf_counter() - start, X_test[:1]
    if classifies:
        error = log_loss(y_test, model.predict_proba(X_test))
    else:
        error = root_mean_squared_error(y_test, model.predict(X_test))
    latency = np.median(timeit.repeat(lambda: model.predict(row), number=1, repeat=300))
    return error, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, latency


if __name__ == "__main__":
    print(
        "| table | our error | CatBoost's | ratio | HistGradientBoosting's ratio | our fit ", end=""
    )
    print("| CatBoost's | our peak memory | one row |\n" + "|---" * 9 + "|")
    ratios = []
    for name in runpy.run_path(sys.argv[1])["NAMES"]:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            jobs = [(each, sys.argv[1], name) for each in (ours, catboost, histogram_boosting)]
            (error, seconds, peak, latency), cat, boosted = (pool.apply(measured, j) for j in jobs)
        ratios.append((error / cat[0], boosted[0] / cat[0]))
        print(
            f"| {name} | {error:.5g} | {cat[0]:.5g} | {ratios[-1][0]:.3f} | {ratios[-1][1]:.3f} "
            f"| {seconds:.1f} s | {cat[1]:.1f} s | {peak / 1e6:.0f} MB | {latency * 1e3:.2f} ms |",
            flush=True,
        )
    print(
        "| geometric mean | | | **{:.3f}** | {:.3f} | | | | |".format(
            *np.exp(np.log(ratios).mean(0))
        )
    )

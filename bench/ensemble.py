"""Time n_ensemble against as many single fits, and against JAX's vmap over the members."""

import warnings
from functools import cache, partial

import jax
import numpy as np
from jax_peer import epoch_function
from timing import alternate, speedup
from workloads import Workload, first_weights

from ann_accel import MLPClassifier

CASES = [
    (Workload((64, 100, 10), 200, 100_000, 10), 16),
    (Workload((20, 64, 64, 3), 32, 48_000, 4), 16),
    (Workload((54, 128, 128, 7), 256, 51_200, 8), 5),
]


def fit_ours(work, X, y, **settings):
    options = {"batch_size": work.batch, "max_iter": work.epochs, "n_iter_no_change": work.epochs}
    return MLPClassifier(work.layers[1:-1], **options, **settings).fit(X, y).loss_


def fit_singles(work, X, y, members):
    return np.mean([fit_ours(work, X, y, random_state=seed, jit=True) for seed in range(members)])


@cache
def mapped_epoch(work):
    return jax.jit(jax.vmap(epoch_function(work), (0, None, None, 0)), donate_argnums=0)


def fit_jax(work, X, y, members):
    parameters = [np.stack([array] * members) for array in first_weights(work)]
    moments, random = [[0 * p for p in parameters] for _ in range(2)], np.random.default_rng(0)
    state, X, y = jax.device_put(((parameters, *moments, np.ones(members, X.dtype)), X, y))
    for _ in range(work.epochs):
        orders = np.array([random.permutation(work.rows) for _ in range(members)], np.int32)
        state, losses = mapped_epoch(work)(state, X, y, orders.reshape(members, -1, work.batch))
    return float(losses.mean())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| layers/batch | members | our fit | single fits | jax |\n|---|---|---|---|---|")
    for work, members in CASES:
        data = (work, *work.data())
        calls = {
            "ann_accel": partial(fit_ours, *data, n_ensemble=members, random_state=0),
            "singles": partial(fit_singles, *data, members),
            "jax": partial(fit_jax, *data, members),
        }
        alternate(calls, 1)
        seconds, losses = alternate(calls, 3)
        np.testing.assert_allclose(losses["jax"], losses["ann_accel"], rtol=0.1)
        ratios = " | ".join(f"{speedup(seconds, peer):.2f}x" for peer in ("singles", "jax"))
        print(
            f"| {work} | {members} | {np.median(seconds['ann_accel']):.1f} s | {ratios} |",
            flush=True,
        )

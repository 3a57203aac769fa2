"""Race a whole warm `fit` against scikit-learn, PyTorch and JAX on this machine's CPU."""

import argparse
import math
import sys
from functools import partial

import jax
import numpy as np
import torch
from peers import CONTENDERS
from timing import alternate, speedup
from workloads import HEADLINE, workload

SIMILAR_LOSS = 0.1, 0.02  # relative and absolute; the libraries shuffle differently


def product_rate(dtype, size=2048):
    """Return the best rate of a large matrix product among the peers, in FLOP/s."""
    a = np.random.default_rng(0).random((size, size), dtype=dtype)
    with jax.enable_x64(a.dtype == np.float64):
        in_torch, in_jax, product = torch.from_numpy(a), jax.device_put(a), jax.jit(jax.numpy.dot)
        calls = {
            "numpy": lambda: a @ a,
            "torch": lambda: in_torch @ in_torch,
            "jax": lambda: product(in_jax, in_jax).block_until_ready(),
        }
        seconds, _ = alternate(calls, 5)
    best = min(seconds, key=lambda name: seconds[name].min())
    return 2 * size**3 / seconds[best].min(), best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=HEADLINE, help="such as 64-100-10/200")
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--seconds", type=float, default=1.3, help="that our fit should take")
    options = parser.parse_args()

    rate, library = product_rate(options.dtype)
    print(f"Matrix-product rate: {rate / 1e9:.0f} GFLOP/s ({library}, {options.dtype})\n")
    columns = [
        "layers/batch",
        "our fit",
        *options.peers,
        "fastest peer",
        "of product rate",
        "losses",
    ]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    all_similar = True
    for work in map(workload, options.networks):
        X, y = work.data(options.dtype)
        trial, _ = alternate({"ours": partial(CONTENDERS["ann_accel"], work, X, y, jit=True)}, 3)
        work = work._replace(epochs=math.ceil(work.epochs * options.seconds / trial["ours"].min()))
        calls = {n: partial(CONTENDERS[n], work, X, y) for n in ("ann_accel", *options.peers)}
        for name in options.peers:  # Everyone compiles before the clock starts.
            CONTENDERS[name](work._replace(epochs=1), X, y)
        calls["ann_accel"]()
        seconds, losses = alternate(calls, options.rounds)
        ours, ratios = np.median(seconds["ann_accel"]), [speedup(seconds, p) for p in options.peers]
        similar = np.allclose(list(losses.values()), losses["ann_accel"], *SIMILAR_LOSS)
        all_similar &= similar
        cells = [
            f"{work} | {ours:.2f} s",
            *(f"{ratio:.1f}x" for ratio in ratios),
            f"**{min(ratios):.2f}x** | {work.flops / ours / rate:.0%}",
            f"{min(losses.values()):.3f} to {max(losses.values()):.3f}" + " DIFFER" * (not similar),
        ]
        print("|", " | ".join(cells), "|", flush=True)
    return 0 if all_similar else "The contenders did not reach similar losses."


if __name__ == "__main__":
    sys.exit(main())

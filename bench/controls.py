"""Time a whole fit with dropout and class weights, and with other controls, against a plain one."""

import warnings
from functools import partial

from peers import fit_ours
from timing import alternate, speedup
from workloads import Workload

WORKLOADS = [
    Workload((64, 100, 10), 200, 100_000, 20),
    Workload((20, 64, 64, 3), 32, 100_000, 8),
    Workload((54, 128, 128, 7), 256, 100_000, 6),
    Workload((784, 256, 128, 10), 128, 40_000, 2),
    Workload((30, 50, 2), 200, 100_000, 40),
]
CONTROLS = {
    "dropout and class weights": {"dropout": 0.2, "class_weight": "balanced"},
    "weight decay and cosine": {"weight_decay": 0.01, "learning_rate": "cosine"},
    "missing and standardize": {"missing": "mean", "standardize": True},
    "GELU": {"activation": "gelu"},
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| layers/batch |", " | ".join(CONTROLS), "|\n" + "|---" * (1 + len(CONTROLS)) + "|")
    for work in WORKLOADS:
        fit = partial(fit_ours, work, *work.data(), jit=True)
        calls = {"ann_accel": fit} | {name: partial(fit, **c) for name, c in CONTROLS.items()}
        alternate(calls, 1, settle=False)
        seconds, _ = alternate(calls, 9, settle=False)
        costs = " | ".join(f"{speedup(seconds, name) - 1:+.0%}" for name in CONTROLS)
        print(f"| {work} | {costs} |", flush=True)

"""Time every estimator through every call, cold and warm, on shapes drawn from a seed.

Cold is the first such call in a new process that has its imports and its data. Warm is a later one.
A ratio is a peer's time over ours. The cells are listed from the worst ratio to the best.
"""

import argparse
import math
import multiprocessing
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sweep_calls import CALLS, fitted_models
from sweep_cases import KINDS
from timing import alternate

SHARES = {"multilayer": 1, "perceptron": 1 / 4, "recurrent": 1 / 8, "tabular": 1 / 16}  # of cases
WARM_UP_SECONDS = 0.5
SHORTEST_SECONDS = 0.02  # Shorter calls are repeated.
LIBRARIES = ["ann_accel", "catboost", "jax", "onnxruntime", "pandas", "torch._dynamo"]
OURS, REFERENCE = "ann_accel", "scikit-learn"


class Cell(NamedTuple):
    kind: str
    case: str
    call: str
    state: str
    seconds: float
    ratios: dict

    @property
    def fastest(self):
        return min(self.ratios, key=self.ratios.get)

    def __str__(self):
        reference = f"{self.ratios[REFERENCE]:.2f}x" if REFERENCE in self.ratios else ""
        return (
            f"| {self.kind} {self.case} | {self.call}, {self.state} | {self.seconds * 1e3:.4g} ms "
            f"| {reference} | {self.ratios[self.fastest]:.2f}x {self.fastest} |"
        )


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_call(name, *arguments):
    warnings.simplefilter("ignore")
    return timed(CALLS[name](*arguments))


def cold(name, case, models, folder, rounds):
    seconds = {who: [] for who in models}
    for _ in range(rounds):
        for who, model in models.items():
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                seconds[who].append(pool.apply(first_call, (name, case, who, model, folder)))
    return {who: np.array(times) for who, times in seconds.items()}


def warm(calls, rounds):
    def repeated(call, times):
        for _ in range(times):
            call()

    counts = {}
    for who, call in calls.items():
        seconds = spent = timed(call)
        while spent < WARM_UP_SECONDS:  # Repeated calls are compiled once they have repaid it.
            spent += timed(call)
        counts[who] = math.ceil(SHORTEST_SECONDS / (seconds if seconds > 0.2 else timed(call)))
    loops = {who: lambda who=who: repeated(calls[who], counts[who]) for who in calls}
    return {who: times / counts[who] for who, times in alternate(loops, rounds)[0].items()}


def cells_of(case, options):
    models = fitted_models(case, lambda who: who == OURS or who in (options.peers or [who]))
    for name in options.calls:
        with tempfile.TemporaryDirectory() as folder:
            calls = {who: CALLS[name](case, who, m, Path(folder)) for who, m in models.items()}
            calls = {who: call for who, call in calls.items() if call}
            if OURS not in calls or len(calls) < 2:
                continue
            seconds = {"warm": warm(calls, options.rounds)}
            if options.cold_rounds:
                able = {who: models[who] for who in calls}
                seconds["cold"] = cold(name, case, able, Path(folder), options.cold_rounds)
        for state, times in seconds.items():
            ours = times.pop(OURS)
            ratios = {who: float(np.median(theirs / ours)) for who, theirs in times.items()}
            yield Cell(case.kind, case.name, name, state, float(np.median(ours)), ratios)


def spread_of(ratios):
    if not ratios:
        return " | "
    slower = sum(ratio < 1 for ratio in ratios)
    mean = np.exp(np.log(ratios).mean())
    return f"{mean:.2f}x | {min(ratios):.2f}x, {slower} of {len(ratios)}"


def report(cells):
    print("\n| case | call | our time | scikit-learn | fastest peer |\n" + "|---" * 5 + "|")
    print(*sorted(cells, key=lambda cell: cell.ratios[cell.fastest]), sep="\n")
    columns = ["geometric mean", "worst, and how many are slower"]
    heads = [f"{peer}: {column}" for peer in (REFERENCE, "fastest peer") for column in columns]
    print("\n| estimator | call |", " | ".join(heads), "|\n" + "|---" * 6 + "|")
    groups = {}
    for cell in cells:
        family = cell.kind.removesuffix("Classifier").removesuffix("Regressor")
        groups.setdefault((family, list(CALLS).index(cell.call), cell.state), []).append(cell)
    for (family, _, state), group in sorted(groups.items()):
        reference = spread_of([c.ratios[REFERENCE] for c in group if REFERENCE in c.ratios])
        fastest = spread_of([cell.ratios[cell.fastest] for cell in group])
        print(f"| {family} | {group[0].call}, {state} | {reference} | {fastest} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=16, help="of MLPs; the others get fewer")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--peers", nargs="+", help="by default, all that have the call")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold-rounds", type=int, default=1)
    options, cells = parser.parse_args(), []
    warnings.simplefilter("ignore")
    multiprocessing.set_forkserver_preload(LIBRARIES)
    for kind in options.kinds:
        for number in range(math.ceil(options.cases * SHARES[kind])):
            random = np.random.default_rng([options.seed, list(KINDS).index(kind), number])
            for cell in cells_of(KINDS[kind](random, options.device), options):
                print(cell, flush=True)
                cells.append(cell)
    report(cells)


if __name__ == "__main__":
    main()

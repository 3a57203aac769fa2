"""Time two one-thread MPI ranks against one process with one thread. Run it under mpiexec -n 2."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import time
import warnings

import numpy as np
from mpi4py import MPI
from workloads import Workload

from ann_accel import MLPClassifier

WORKLOADS = [
    Workload((784, 1024, 1024, 10), 4096, 40_960, 2),
    Workload((784, 256, 128, 10), 1024, 40_960, 10),
    Workload((54, 128, 128, 7), 4096, 409_600, 4),
    Workload((54, 128, 128, 7), 256, 409_600, 2),
]


def seconds(work, X, y, comm):
    options = {"batch_size": work.batch, "max_iter": work.epochs, "n_threads": 1, "jit": True}
    start = time.perf_counter()
    MLPClassifier(work.layers[1:-1], random_state=0, **options).fit(X, y, comm=comm)
    return time.perf_counter() - start


def rest_until_all_arrive(comm):
    """A barrier would spin, and take a core from the rank that is being timed."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.01)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    world = MPI.COMM_WORLD
    if not world.rank:
        print(f"| layers/batch | one process | {world.size} ranks are faster by |\n|---|---|---|")
    for work in WORKLOADS:
        X, y = work.data()
        shard, rounds = [np.array_split(a, world.size)[world.rank] for a in (X, y)], []
        for _ in range(6):
            alone = 0 if world.rank else seconds(work, X, y, None)
            rest_until_all_arrive(world)
            rounds.append((alone, alone / seconds(work, *shard, world)))
        if not world.rank:
            print(
                "| {} | {:.1f} s | {:.2f}x |".format(work, *np.median(rounds[1:], axis=0)),
                flush=True,
            )

"""Compiled steps against eager ones, on random networks, data and settings."""

from functools import partial

import numpy as np
import pytest
import random_jobs
from random_formulas import random_formula_case
from random_jobs import random_case, random_sparse_case, results

from ann_accel.backends.cpu import runner, thread_tuner

assert_matches_eager = partial(random_jobs.assert_matches_eager, partial(runner.load, None))


@pytest.mark.parametrize("seed", range(40))
def test_random_case(poisoned, target, seed):
    assert_matches_eager(*random_case(seed + 100 * target.vector_bytes))


@pytest.mark.parametrize("seed", range(12))
def test_sparse_products(poisoned, target, seed):
    assert_matches_eager(*random_sparse_case(seed + 96 * target.vector_bytes))


@pytest.mark.parametrize("seed", range(24))
def test_random_sequences(poisoned, target, seed):
    assert_matches_eager(*random_case(seed + 104 * target.vector_bytes, recurrent=True))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("shards", "recurrent"), [(0, False), (3, False), (0, True)])
def test_random_formulas(monkeypatch, poisoned, target, shards, recurrent, seed):
    monkeypatch.setattr(runner, "shards_for", lambda layout, rows: shards)
    assert_matches_eager(*random_formula_case(seed + target.vector_bytes + 6 * shards, recurrent))


@pytest.mark.parametrize(
    ("sizes", "batch"), [([2100, 1100, 3], 9), ([3, 70, 2100], 9), ([300, 400, 2], 2100)]
)
def test_products_deeper_than_one_block(poisoned, sizes, batch):
    assert_matches_eager(*random_case(0, sizes, batch, "d"))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("shards", "recurrent"), [(0, False), (5, False), (0, True)])
def test_results_do_not_depend_on_the_threads(monkeypatch, poisoned, shards, recurrent, seed):
    job, steps = random_case(seed, recurrent=recurrent)
    monkeypatch.setattr(runner, "shards_for", lambda layout, rows: shards)
    assert_matches_eager(job, steps)
    outcomes = []
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(runner, "most_threads", lambda *_, threads=threads: threads)
        outcomes.append([array.tobytes() for array in results(runner.load(None, job), steps)])
    assert outcomes[1:] == outcomes[:-1]


def test_results_survive_a_change_of_threads_at_every_step(monkeypatch):
    job, steps = random_case(0, [40, 70, 5], 200)
    expected = results(runner.load(1, job), steps)
    monkeypatch.setattr(runner, "most_threads", lambda *_: 3)
    monkeypatch.setattr(runner, "WORK_PER_CALL", 1)
    monkeypatch.setattr(
        thread_tuner.ThreadTuner, "report", lambda s, *_: setattr(s, "threads", s.threads % 3 + 1)
    )
    np.testing.assert_equal(results(runner.load(None, job), steps), expected)


def test_weights_that_take_the_tallest_tiles(poisoned):
    assert_matches_eager(*random_case(0, [700, 800, 3], 601, "d"))


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize(("batch", "width"), [(3, 40), (16, 16), (17, 33), (100, 130), (57, 7)])
@pytest.mark.parametrize("columns", [slice(None), slice(None, None, -1)])
def test_consecutive_rows_of_column_major_data(poisoned, target, dtype, batch, width, columns):
    job, steps = random_case(3, [width, 9, 2], batch, dtype)
    X = np.random.default_rng(0).normal(size=job.data[0].shape)
    X = np.asfortranarray(X, dtype)[:, columns]
    assert_matches_eager(job._replace(data=[X]), steps._replace(order=None))

"""Generated CUDA code against eager NumPy, with every buffer's bounds in sight of a checker."""

import re

import numpy as np
import pytest
import random_jobs
from random_formulas import random_formula_case
from random_jobs import random_case, random_sparse_case

from ann_accel.backends import select
from ann_accel.backends.cuda import launches, layout
from ann_accel.backends.interface import Job, Steps

pytestmark = pytest.mark.usefixtures("exact_bounds")


def assert_matches_eager(job, steps, precision=None, tolerance=None):
    backend = select("cuda", jit=True, precision=precision)
    download = backend.library.download
    random_jobs.assert_matches_eager(backend.loader(True), job, steps, download, tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_staged_step(seed):
    assert_matches_eager(*random_case(seed))


@pytest.mark.parametrize("seed", range(16))
def test_sequences(seed):
    assert_matches_eager(*random_case(seed, recurrent=True))


@pytest.mark.parametrize("seed", range(12))
def test_sparse_products(monkeypatch, seed):
    monkeypatch.setattr(launches, "LIBRARY_WEIGHTS", 1000 * (seed % 3))
    assert_matches_eager(*random_sparse_case(seed, batch=300 if seed == 4 else None))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("recurrent", [False, True])
def test_random_formulas(monkeypatch, recurrent, seed):
    monkeypatch.setattr(launches, "LIBRARY_WEIGHTS", 10_000 * (seed % 2))
    assert_matches_eager(*random_formula_case(seed, recurrent))


def test_sequences_too_wide_for_shared_memory():
    assert_matches_eager(*random_case(0, [3, 600, 2], 6, "d", recurrent=True))


@pytest.mark.parametrize("seed", range(24, 40))
def test_with_some_products_in_the_library(monkeypatch, seed):
    monkeypatch.setattr(launches, "LIBRARY_WEIGHTS", 0 if seed < 32 else 1000)
    assert_matches_eager(*random_case(seed))


def test_values_too_wide_for_shared_memory():
    assert_matches_eager(*random_case(0, [5, 1100, 3, 1100], 6, "d"))


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 1e-2), ("bfloat16", 5e-2)])
@pytest.mark.parametrize("seed", range(4))
def test_reduced_precision(all_large, precision, tolerance, seed):
    assert_matches_eager(*random_case(seed, [40, 33, 20, 9], 32, "f"), precision, tolerance)


def test_bfloat16_rounds_to_nearest_even(all_large):
    ulp = 2.0**-7
    x = np.array([[1 + ulp / 2, 1 + 3 * ulp / 2, 1 + 0.51 * ulp, -1 - 0.49 * ulp]], np.float32)
    job = Job(lambda xp, s, d, _: (s, d[0] @ s[0]), [np.eye(4, dtype=np.float32)], [x], 0, 1)
    backend = select("cuda", jit=True, precision="bfloat16")
    steps = Steps(None, np.array([0]), np.array([1]), np.empty((1, 0)))
    output, _ = random_jobs.results(backend.loader(True)(job), steps, backend.library.download)
    assert output.tolist() == [[1, 1 + 2 * ulp, 1 + ulp, -1]]


@pytest.mark.parametrize(
    ("sizes", "batch", "dtype"), [([390, 130, 3], 9, "f"), ([780, 100, 2], 170, "d")]
)
def test_the_taller_tiles_of_a_large_gradient(sizes, batch, dtype):
    assert_matches_eager(*random_case(0, sizes, batch, dtype))


@pytest.mark.parametrize("first_column", [0, 1, 2])
def test_rows_are_read_however_they_are_aligned(gpu, first_column):
    X = np.random.default_rng(0).random((6, 12), np.float32)
    view = gpu.asarray(X)[:, first_column : first_column + 8]
    job = Job(lambda xp, s, d, _: (s, d[0] + s[0]), [np.ones(8, np.float32)], [view], 0, 6)
    backend = select("cuda", jit=True)
    steps = Steps(None, np.array([0]), np.array([6]), np.empty((1, 0)))
    output, _ = random_jobs.results(backend.loader(True)(job), steps, backend.library.download)
    assert (output == X[:, first_column : first_column + 8] + 1).all()


def run_ignoring_results():
    """Take a small network's steps. Any exception is left to the simulator's own record."""
    try:
        assert_matches_eager(*random_case(0, [5, 40, 3], 9, "f"))
    except (AssertionError, RuntimeError):
        return


def test_the_simulator_notices_a_missing_barrier(card, edit_kernels):
    edit_kernels(lambda source: "".join(source.rsplit("__syncthreads();", 2)))
    with card.expecting_fault("barrier"):
        run_ignoring_results()


def test_the_simulator_notices_a_race_between_blocks(card, edit_kernels):
    def one_tile_for_all(source):
        return re.sub(r"\(\(int\)blockIdx.x - \d+\) / 1 \* 4;", "0;", source)

    edit_kernels(one_tile_for_all)
    with card.expecting_fault("block"):
        run_ignoring_results()


def test_the_simulator_notices_an_overrun_of_a_buffer(card, unchecked, monkeypatch):
    nbytes = layout.Buffer.nbytes

    def a_row_short(buffer, heights, itemsize):
        return nbytes(buffer, {kind: rows - 1 for kind, rows in heights.items()}, itemsize)

    monkeypatch.setattr(layout.Buffer, "nbytes", a_row_short)
    with card.expecting_fault("illegal .* of an allocation"):
        run_ignoring_results()

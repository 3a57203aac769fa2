import numpy as np
import pytest
import scipy.sparse

from ann_accel.backends import select
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.sequential import multilayer
from ann_accel.datasets.examples import Examples
from ann_accel.training.cost_model import PREDICTING, TRAINING, Workload, epochs_to_come
from ann_accel.training.executor import Executor


def sized(layers, rows, passes, costs=TRAINING, jit="auto", X=None, **more):
    X = np.broadcast_to(0.0, (rows, layers[0])) if X is None else X
    network = multilayer(tuple(layers), ACTIVATIONS["relu"])
    work = Workload(costs, network, Examples(X), np.dtype(np.float32))
    executor = Executor(select("cpu", jit), work, rows * passes, **more)
    return executor.is_compiled, executor.sizes.step_rows


def test_only_work_that_repays_it_is_compiled():
    assert sized([4, 100, 3], 150, 100, batch_size=150) == (False, 150)
    assert sized([64, 100, 10], 100_000, 10, batch_size=200) == (True, 200)
    assert not sized([64, 100, 10], 1000, 1, PREDICTING)[0]
    assert sized([64, 100, 10], 10**7, 1, PREDICTING)[0]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("rows", [10, 10**7])
def test_jit_overrides_the_estimate(jit, rows):
    assert sized([64, 100, 10], rows, 1, jit=jit)[0] == jit


def test_a_long_series_of_calls_is_compiled_unless_each_is_tiny():
    assert not sized([64, 100, 10], 5000, 1, batch_size=200)[0]
    assert sized([64, 100, 10], 5000, 1, batch_size=200, earlier_rows=10**7)[0]
    assert not sized([64, 100, 10], 1, 1, batch_size=1, earlier_rows=10**7)[0]


def test_wide_sparse_data_stays_sparse():
    X = scipy.sparse.eye_array(100_000, format="csr")
    assert sized([100_000, 100, 2], 100_000, 100, X=X, batch_size=200) == (True, 200)
    assert Examples(X).stays_sparse
    assert not Examples(X[:, :20], X).stays_sparse
    assert Examples(X[:, :20]).stays_sparse  # In prediction it pays much sooner.


@pytest.mark.parametrize("jit", [False, True])
def test_no_step_takes_all_of_a_large_batch(jit):
    assert sized([64, 100, 10], 10**7, 1, jit=jit, batch_size=10**7)[1] <= 2048
    assert sized([64, 100, 10], 10**7, 1, PREDICTING, jit=jit)[1] <= 2048


def test_a_fit_is_expected_to_last_while_its_loss_falls():
    falling, flat = [1 / epoch for epoch in range(1, 11)], [1.0] * 10
    assert epochs_to_come(falling[:5], 200, 10, 1e-4) == 20
    assert epochs_to_come(flat, 200, 10, 1e-4) == 10
    assert 90 < epochs_to_come(falling, 200, 10, 1e-4) < 130  # It takes 100 more.
    assert epochs_to_come(falling, 50, 10, 0.0) == 40
    assert epochs_to_come([], 200, float("inf"), 1e-4) == 200

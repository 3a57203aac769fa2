"""Weight decay, and what it takes to add an optimiser."""

import pickle
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ann_accel
from ann_accel.core.optimizers import OPTIMIZERS, Optimizer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_weight_decay_is_decoupled_and_spares_biases(regressor, toy, solver):
    options = {"solver": solver, "batch_size": 60, "max_iter": 1, "learning_rate_init": 0.1}
    start, plain, decayed = (
        regressor(**options | extra).fit(toy.X, toy.y)
        for extra in ({"learning_rate_init": 1e-30}, {}, {"weight_decay": 2.0})
    )
    for j in range(2):
        assert_allclose(decayed.coefs_[j], plain.coefs_[j] - 0.2 * start.coefs_[j], atol=1e-14)
        assert_array_equal(decayed.intercepts_[j], plain.intercepts_[j])


def rmsprop(xp, w, g, moments, rate, rho, epsilon):
    square = rho * moments[0] + (1.0 - rho) * (g * g)
    return w - rate * g / (xp.sqrt(square) + epsilon), square


# It has one moment, as SGD has. The estimators have a parameter `epsilon`, but no `rho`.
RMSPROP = Optimizer(rmsprop, ("square",), (("rho", 0.9), ("epsilon", 1e-8)), is_adaptive=True)


@pytest.fixture
def with_rmsprop():
    with mock.patch.dict(OPTIMIZERS, rmsprop=RMSPROP):
        yield


def test_a_solver_that_is_not_in_the_table_is_refused(toy):
    with pytest.raises(ValueError, match="'solver' parameter"):
        ann_accel.MLPRegressor(solver="rmsprop").fit(toy.X, toy.y)


def test_a_new_optimiser_takes_the_steps_of_its_formula(with_rmsprop, regressor, toy, weights):
    settings = {"hidden_layer_sizes": (), "batch_size": 60, "alpha": 0, "epsilon": 0.1}
    w, square = weights(regressor(learning_rate_init=1e-30, **settings).fit(toy.X, toy.y)), 0
    inputs = np.c_[toy.X, np.ones(60)]
    for _ in range(5):
        g = inputs.T @ (inputs @ w - toy.y) / 60
        square = 0.9 * square + 0.1 * g**2
        w = w - 0.05 * g / (np.sqrt(square) + 0.1)
    model = regressor(solver="rmsprop", learning_rate_init=0.05, **settings)
    assert_allclose(weights(model.fit(toy.X, toy.y)), w, rtol=1e-12)


def test_a_new_optimiser_trains_on_after_a_file_and_a_pickle(
    with_rmsprop, regressor, toy, distance, tmp_path
):
    regressor(solver="rmsprop").partial_fit(toy.X, toy.y).save(tmp_path / "model")
    model = ann_accel.load(tmp_path / "model").partial_fit(toy.X, toy.y)
    model = pickle.loads(pickle.dumps(model)).partial_fit(toy.X, toy.y)
    assert distance(model, regressor(solver="rmsprop", max_iter=3).fit(toy.X, toy.y)) == 0


def test_a_new_optimiser_resumes_from_a_checkpoint(
    with_rmsprop, regressor, toy, distance, tmp_path
):
    def crash_once(now):
        epochs.append(now.n_iter_)
        if len(epochs) == 3:
            raise RuntimeError("crash")

    epochs, saving = [], {"checkpoint": tmp_path / "fit", "checkpoint_seconds": 0}
    model = regressor(solver="rmsprop").set_callbacks(ann_accel.EpochCallback(crash_once))
    with pytest.raises(RuntimeError, match="crash"):
        model.fit(toy.X, toy.y, **saving)
    model.fit(toy.X, toy.y, **saving)
    assert epochs == [1, 2, 3, 3, 4, 5]
    assert distance(model, regressor(solver="rmsprop").fit(toy.X, toy.y)) == 0


@pytest.mark.parametrize(("first", "second"), [("sgd", "rmsprop"), ("rmsprop", "sgd")])
def test_a_new_optimiser_inherits_no_moments(with_rmsprop, regressor, toy, distance, first, second):
    model = regressor(solver=first, shuffle=False).partial_fit(toy.X, toy.y)
    without_moments = regressor(solver=second, shuffle=False)
    without_moments.coefs_, without_moments.intercepts_ = model.coefs_, model.intercepts_
    model.set_params(solver=second).partial_fit(toy.X, toy.y)
    assert distance(model, without_moments.partial_fit(toy.X, toy.y)) == 0


def test_a_new_optimiser_serves_the_recurrent_estimators_too(with_rmsprop, execution, toy):
    settings = {"hidden_layer_sizes": 4, "max_iter": 5, "random_state": 0} | execution
    model = ann_accel.RNNRegressor(solver="rmsprop", **settings).fit(toy.X[:, None], toy.y)
    other = ann_accel.RNNRegressor(solver="adam", **settings).fit(toy.X[:, None], toy.y)
    assert model.loss_ < other.loss_ < other.loss_curve_[0]  # Its first steps are longer.

"""What is compiled, when, and what happens to a function that cannot be."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ann_accel import MLPClassifier, MLPRegressor
from ann_accel.core.steps import Train
from ann_accel.training import executor, gradient, lbfgs, trainer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("jit", [False, True, "auto"])
def test_jit_decides_how_a_small_job_runs(toy, loads, jit, solver):
    options = {"hidden_layer_sizes": (4,), "max_iter": 5, "random_state": 0}
    MLPRegressor(jit=jit, solver=solver, **options).fit(toy.X, toy.y).predict(toy.X.repeat(5, 0))
    assert [load.compiled for load in loads] == [jit is True] * 2


@pytest.mark.parametrize("jit", [False, "auto"])
def test_a_long_job_is_compiled_unless_that_is_forbidden(digits, loads, jit):
    MLPClassifier((16,), batch_size=4, max_iter=20, jit=jit, random_state=0).fit(*digits)
    assert loads[0].compiled == (jit == "auto")


def test_a_tiny_prediction_needs_no_runner_and_has_the_same_bits(toy, loads):
    model = MLPRegressor(max_iter=1, standardize=True).fit(toy.X, toy.y)
    loads.clear()
    direct = model.predict(toy.X)
    assert loads == []
    with mock.patch.object(executor, "TINY_MULTIPLY_ADDS", 0):
        assert ((model.predict(toy.X) == direct).all(), len(loads)) == (True, 1)


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_fit_that_goes_on_is_compiled_midway(
    monkeypatch, digits, distance, loads, early_stopping
):
    monkeypatch.setattr(
        trainer, "TRAINING", trainer.TRAINING._replace(compiling=0.02, compiling_matrix=0)
    )
    monkeypatch.setattr(
        trainer, "epochs_to_come", lambda losses, *_: 10**6 if len(losses) == 3 else 1
    )
    auto, eager = (
        MLPClassifier(max_iter=30, random_state=0, jit=jit, early_stopping=early_stopping).fit(
            *digits
        )
        for jit in ("auto", False)
    )
    assert [load.compiled for load in loads if isinstance(load.job.function, Train)] == [
        False,
        True,
        False,
    ]
    assert_allclose(auto.loss_curve_, eager.loss_curve_, rtol=1e-10)
    assert distance(auto, eager) < 1e-10


def test_lbfgs_is_compiled_once_it_has_gone_on(monkeypatch, digits, distance, loads):
    monkeypatch.setattr(lbfgs, "LIKELY_ITERATIONS", 1)
    monkeypatch.setattr(
        gradient, "TRAINING", gradient.TRAINING._replace(compiling=0.005, compiling_matrix=0)
    )
    auto, eager = (
        MLPClassifier(solver="lbfgs", max_iter=10, random_state=0, jit=jit).fit(*digits)
        for jit in ("auto", False)
    )
    assert [load.compiled for load in loads] == [False, True, False]
    assert distance(auto, eager) < 1e-10


def logits(model, X):
    (hidden, last), (hidden_bias, last_bias) = model.coefs_, model.intercepts_
    return np.maximum(X @ hidden + hidden_bias, 0) @ last + last_bias


def test_many_rows_are_predicted_in_chunks(regressor, toy, loads):
    model = regressor().fit(toy.X, toy.y)
    X = np.random.RandomState(1).standard_normal((1_000_003, 3))
    assert_allclose(model.predict(X), logits(model, X)[:, 0], atol=1e-12)
    assert loads[-1].job.max_rows < len(X) / 10

"""What is compiled, when, and what happens to a function that cannot be."""

import math
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from small_problem import NETWORK

from ann_accel import MLPClassifier, MLPRegressor, Network, RNNRegressor
from ann_accel.backends import select
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.losses import LOSSES, Loss, squared_error
from ann_accel.core.steps import Train
from ann_accel.datasets.examples import Examples
from ann_accel.plan.graph import UnsupportedError
from ann_accel.training import executor, gradient, lbfgs, trainer
from ann_accel.training.batches import consecutive_steps
from ann_accel.training.cost_model import PREDICTING, Workload
from ann_accel.training.executor import Executor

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


def reversed_twice(x):
    """Return x, by a slice with a step, which the tracer refuses."""
    return x[:, ::-1][:, ::-1]


def smooth_loss(xp, z, y):
    """Half log cosh and half Huber, as a mean over the outputs."""
    error = z - y
    slope = xp.clip(error, -1.0, 1.0)
    terms = xp.logaddexp(error, -error) + slope * (error - 0.5 * slope)
    return xp.mean(terms, axis=1, keepdims=True), (xp.tanh(error) + slope) / z.shape[1]


NEW_LOSSES = {
    "refused": Loss(lambda xp, z, y: squared_error(xp, reversed_twice(z), y), "identity"),
    "smooth": Loss(smooth_loss, "identity"),
}
REFUSED_ACTIVATION = ACTIVATIONS["tanh"]._replace(function=lambda xp, z: xp.tanh(reversed_twice(z)))
X = np.random.default_rng(0).normal(size=(300, 3))
Y = np.sin(X[:, :2])
SMALL = {"hidden_layer_sizes": 4, "batch_size": 100, "max_iter": 3, "random_state": 0}


@pytest.fixture(autouse=True)
def new_functions():
    with (
        mock.patch.dict(LOSSES, NEW_LOSSES),
        mock.patch.dict(ACTIVATIONS, refused=REFUSED_ACTIVATION),
    ):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(params=["loss", "activation"])
def refused(request):
    """The parameter that selects a function which cannot be compiled."""
    return {request.param: "refused"}


def mlp(**settings):
    def results(**more):
        model = MLPRegressor(**SMALL | settings | more).fit(X, Y)
        return model.predict(X), model.loss_, getattr(model, "validation_scores_", None) or 0

    return results


def partial_fits(**settings):
    model = MLPRegressor(**SMALL | settings).partial_fit(X, Y).partial_fit(X, Y)
    return model.coefs_


def recurrent(**settings):
    sequences = X.reshape(100, 3, 3)
    return [RNNRegressor(**SMALL | settings).fit(sequences, Y[::3]).predict(sequences)]


def textbook(**settings):
    network = Network([3, 4, 2], **{"loss": "squared_error"} | settings, random_state=0)
    network.fit(X, Y, solver="gd", max_iter=2).fit(X, Y, max_iter=2)
    return network.forward(X), network.cost(X, Y), *network.gradient(X, Y)


CALLS = {
    "adam": mlp(),
    "lbfgs": mlp(solver="lbfgs"),
    "validation": mlp(early_stopping=True),
    "ensemble": mlp(n_ensemble=2),
    "partial_fit": partial_fits,
    "recurrent": recurrent,
    "Network": textbook,
}


@pytest.mark.parametrize("call", CALLS)
def test_what_cannot_be_compiled_runs_eagerly(backend, refused, call, compile_after, loads):
    compile_after(0)
    results = CALLS[call](**refused, backend=backend, jit="auto")
    assert loads[0].compiled
    expected = CALLS[call](**refused, backend=backend, jit=False)
    for pair in zip(results, expected, strict=True):
        assert_allclose(*pair, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("call", CALLS)
def test_jit_true_names_what_cannot_be_compiled(backend, refused, call):
    with pytest.raises(UnsupportedError, match=r"slice .* has a step.* cannot be compiled"):
        CALLS[call](**refused, backend=backend, jit=True)


def test_a_fit_that_is_really_large_falls_back_too(refused, loads, distance):
    large = np.tile(X, (400, 1)), np.tile(Y, (400, 1))
    auto, eager = (MLPRegressor(**SMALL | refused, jit=jit).fit(*large) for jit in ("auto", False))
    assert [load.compiled for load in loads] == [True, False, False]
    assert distance(auto, eager) == 0


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"n_iter_no_change": 2, "tol": 0}, 10 * len(X)),
        ({"n_iter_no_change": 4, "tol": 0, "early_stopping": True}, 10 * len(X)),
        ({"solver": "lbfgs", "tol": 0}, 25 * len(X)),
    ],
    ids=["adam", "validation", "lbfgs"],
)
def test_a_switch_in_mid_fit_falls_back_and_is_tried_once(
    refused, settings, rows, compile_after, loads, distance
):
    compile_after(rows)
    settings = SMALL | refused | settings | {"max_iter": 40}
    auto = MLPRegressor(**settings).fit(X, Y)
    for function in {load.job.function for load in loads}:
        tries = [load.compiled for load in loads if load.job.function == function]
        assert tries == [False, True, False]
    eager = MLPRegressor(**settings, jit=False).fit(X, Y)
    assert (distance(auto, eager) < 1e-10, auto.n_iter_) == (True, eager.n_iter_)


def test_a_prediction_that_falls_back_still_checks_its_inputs(backend, compile_after):
    compile_after(0)
    model = MLPRegressor(**SMALL, activation="refused", backend=backend).fit(X, Y)
    large = np.tile(X, (200, 1))  # so large that its check is left to compiled code
    assert_allclose(model.predict(large)[-300:], model.predict(X), atol=1e-14)
    large[-1, 2] = np.inf
    with pytest.raises(ValueError, match="infinity, in column 2, row 59999"):
        model.predict(large)


def test_a_loss_of_everyday_functions_is_compiled(backend, compile_after, loads, distance):
    compile_after(0)
    auto, eager = (
        MLPRegressor("smooth", **SMALL, backend=backend, jit=jit).fit(X, Y)
        for jit in ("auto", False)
    )
    assert [load.compiled for load in loads] == [True, False]
    assert distance(auto, eager) < 1e-12
    assert_allclose(auto.loss_curve_, eager.loss_curve_, rtol=1e-12)


def executor_for(expected_rows, jit="auto", **arguments):
    work = Workload(PREDICTING, NETWORK, Examples(X), X.dtype)
    return Executor(select("cpu", jit), work, expected_rows, **arguments)


def test_earlier_rows_count_towards_compiling(compile_after):
    compile_after(1000)
    assert not executor_for(999).is_compiled
    assert executor_for(1000).is_compiled
    assert executor_for(400, earlier_rows=600).is_compiled
    assert not executor_for(math.inf, jit=False).is_compiled


def test_the_state_survives_the_switch_to_compiled_code(compile_after, loads):
    def add_up(xp, state, batch, scalars):
        total = state[0] + xp.sum(batch[0], axis=0)
        return [total], xp.sum(batch[0])

    compile_after(1000)
    with executor_for(300) as running:
        running.load(add_up, [np.zeros(3)], Examples(X), 0)
        for rows, switches in [(600, False), (1200, True), (1800, False)]:
            running.runner.run(consecutive_steps(300, running.sizes.step_rows, None))
            assert running.compile_if_repaid(rows) == switches
        assert_allclose(running.read(slice(1)), [3 * X.sum(axis=0)])
    assert [load.compiled for load in loads] == [False, True]

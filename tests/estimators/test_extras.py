"""The options that scikit-learn does not have."""

from unittest import mock

import joblib
import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import neural_network

from ann_accel import MLPClassifier, MLPRegressor
from ann_accel.backends.cpu.worker_pool import WorkerPool
from ann_accel.backends.eager import EagerRunner
from ann_accel.training import executor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_one_vs_all_is_multilabel_training_on_one_hot_rows(classifier, toy, distance, solver):
    options = {"hidden_layer_sizes": (4,), "batch_size": 16, "max_iter": 5, "solver": solver}
    ours = classifier(loss="one_vs_all", **options).fit(toy.X, toy.labels)
    theirs = neural_network.MLPClassifier(random_state=0, **options)
    outputs = theirs.fit(toy.X, np.eye(3)[toy.labels]).predict_proba(toy.X)
    assert ours.out_activation_ == "logistic"
    assert distance(ours, theirs) < 1e-10
    assert ours.loss_ == pytest.approx(theirs.loss_, rel=1e-10)
    assert_allclose(ours.predict_proba(toy.X), outputs / outputs.sum(axis=1, keepdims=True))
    assert_array_equal(ours.predict(toy.X), outputs.argmax(axis=1))


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
def test_squared_error_takes_the_textbooks_step(classifier, toy, kind):
    X, hot = toy.X, np.eye(3)[toy.labels]
    y, Y = {
        "binary": (toy.labels == 0, hot[:, :1]),
        "multiclass": (toy.labels, hot),
        "multilabel": (1 - hot, 1 - hot),
    }[kind]
    plain = {"solver": "sgd", "momentum": 0.0, "alpha": 0.0, "batch_size": 60}
    model = classifier(loss="squared_error", hidden_layer_sizes=(), learning_rate_init=1, **plain)
    W, b = model.fit(X, y).coefs_[0].copy(), model.intercepts_[0].copy()
    p = expit(X @ W + b)
    model.partial_fit(X, y)
    assert model.loss_ == pytest.approx(((p - Y) ** 2).sum() / 120, rel=1e-12)
    assert_allclose(model.coefs_[0], W - X.T @ ((p - Y) * p * (1 - p)) / 60)


@pytest.mark.parametrize("precision", [None, "float32", "float64"])
@pytest.mark.parametrize("given", ["float32", "float64"])
def test_precision_overrides_the_inputs_dtype(regressor, toy, distance, given, precision):
    X, dtype = toy.X.astype(given), precision or given
    model = regressor(precision=precision).fit(X, toy.y)
    arrays = [*model.coefs_, *model.intercepts_, model.predict(X)]
    assert {array.dtype.name for array in arrays} == {dtype}
    assert distance(model, regressor().fit(X.astype(dtype), toy.y)) == 0


def test_precision_can_change_for_a_warm_fit(regressor, toy, distance):
    model = regressor(precision="float32", warm_start=True).fit(toy.X, toy.y)
    model.set_params(precision="float64").fit(toy.X, toy.y)
    assert model.coefs_[0].dtype == np.float64
    assert 0 < distance(model, regressor(max_iter=10).fit(toy.X, toy.y)) < 1e-5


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


def test_auto_backend_gives_the_cpus_model(toy, distance):
    auto, cpu = (
        MLPClassifier((4,), max_iter=5, random_state=0, backend=name).fit(toy.X, toy.labels)
        for name in ("auto", "cpu")
    )
    assert distance(auto, cpu) < 1e-10


def wide(**options):
    return MLPClassifier((128,), max_iter=3, random_state=0, **options)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_n_threads_never_changes_a_compiled_result(digits, weights, solver):
    one, *others = (wide(jit=True, solver=solver, n_threads=n) for n in (1, 2, 3, None))
    one.fit(*digits)
    for model in others:
        assert_array_equal(weights(model.fit(*digits)), weights(one))
        assert model.loss_ == one.loss_
        assert_array_equal(model.predict_proba(digits[0]), one.predict_proba(digits[0]))


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize("n_threads", [1, 2])
def test_n_threads_sizes_the_compiled_pool(digits, monkeypatch, n_threads):
    sizes, real_run = set(), WorkerPool.run

    def run(pool):
        sizes.add(pool.size)
        real_run(pool)

    monkeypatch.setattr(WorkerPool, "run", run)
    wide(jit=True, n_threads=n_threads).fit(*digits)
    assert max(sizes) == n_threads


def test_n_threads_limits_blas_during_an_eager_fit_only(digits, monkeypatch):
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    during, real_run = set(), EagerRunner.run

    def threads():
        return {library["num_threads"] for library in blas.info()}

    def run(runner, steps):
        during.update(threads())
        return real_run(runner, steps)

    monkeypatch.setattr(EagerRunner, "run", run)
    with blas.limit(limits=2):
        if threads() != {2}:
            pytest.skip("this BLAS has no thread count to set")
        wide(jit=False, n_threads=1).fit(*digits)
        assert (during, threads()) == ({1}, {2})


def test_a_tiny_prediction_needs_no_runner_and_has_the_same_bits(toy, loads):
    model = MLPRegressor(max_iter=1, standardize=True).fit(toy.X, toy.y)
    loads.clear()
    direct = model.predict(toy.X)
    assert loads == []
    with mock.patch.object(executor, "TINY_MULTIPLY_ADDS", 0):
        assert ((model.predict(toy.X) == direct).all(), len(loads)) == (True, 1)

"""A call is compiled once it, or the calls already made in this process, will repay that."""

import itertools
import pickle
from functools import lru_cache

import numpy as np
import pytest
from numpy.testing import assert_equal

import ann_accel
from ann_accel import MLPClassifier, MLPRegressor, TabularRegressor, backends
from ann_accel.backends.compiled import CACHED_PROGRAMS, Signature
from ann_accel.core.activations import ACTIVATIONS, identity
from ann_accel.core.sequential import multilayer
from ann_accel.datasets.examples import Examples
from ann_accel.training.executor import Executor
from ann_accel.training.predictor import FittedNetwork, Predictor
from ann_accel.training.state import zeros

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(300, 3))
Y = np.sin(X[:, 0])
SMALL = {"hidden_layer_sizes": 4, "activation": "tanh", "batch_size": 100, "random_state": 0}
CALLS = {
    "partial_fit": lambda model, X, y: model.partial_fit(X, y),
    "predict": lambda model, X, y: model.predict(X),
    "score": lambda model, X, y: model.score(X, y),
}


def through_a_file(model, folder):
    model.save(folder / "model")
    return ann_accel.load(folder / "model")


def through_a_pickle(model, folder):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("reopened", [through_a_file, through_a_pickle])
@pytest.mark.parametrize("call", CALLS)
def test_a_reopened_models_first_call_is_eager(
    digits, tmp_path, forget_usage, loads, reopened, call
):
    """This uses the real cost model, on a call that is large enough to gain from compiled code."""
    X, y = np.tile(digits[0], (3, 1)), np.tile(digits[1], 3)
    model = MLPClassifier(max_iter=1, jit=False, n_threads=1, random_state=0).fit(X, y)
    model.set_params(jit="auto").t_ = 10**12
    forget_usage()
    loads.clear()
    CALLS[call](reopened(model, tmp_path), X, y)
    assert [load.compiled for load in loads] == [False]


@pytest.mark.parametrize("call", CALLS)
def test_repeated_calls_are_compiled_once_their_rows_repay_it(
    forget_usage, compile_after, loads, call
):
    model = MLPRegressor(**SMALL, max_iter=20, jit=False).fit(X, Y).set_params(jit="auto")
    compile_after(3.5 * len(X))
    for _ in range(2):
        forget_usage()
        loads.clear()
        for _ in range(5):
            CALLS[call](model, X, Y)
        assert [load.compiled for load in loads] == [False, False, False, True, True]


def test_the_real_cost_model_compiles_a_long_series_of_calls(digits, loads):
    X, y = np.tile(digits[0], (3, 1)), np.tile(digits[1], 3)
    model = MLPClassifier(n_threads=1, random_state=0)
    for call in (lambda: model.partial_fit(X, y, classes=range(10)), lambda: model.predict(X)):
        loads.clear()
        while len(loads) < 200 and not any(load.compiled for load in loads):
            call()
        assert (loads[0].compiled, loads[-1].compiled) == (False, True)


def test_predictions_by_models_of_one_shape_count_together(compile_after, loads):
    *models, other = (
        MLPRegressor(**SMALL | {"hidden_layer_sizes": units}, max_iter=1).fit(X, Y)
        for units in (4, 4, 5)
    )
    compile_after(1.5 * len(X))
    loads.clear()
    for model in (models[0], other, models[1]):
        model.predict(X)
    assert [load.compiled for load in loads] == [False, False, True]


@pytest.fixture
def compilations(monkeypatch):
    """Returns how often a cache of `CACHED_PROGRAMS` has missed. Nothing is really compiled."""
    programs, real_loader = lru_cache(CACHED_PROGRAMS)(id), backends.Backend.loader

    def loader(backend, compiled):
        def load(job):
            if compiled:
                programs(Signature.of(job))
            return real_loader(backend, False)(job)

        return load

    monkeypatch.setattr(backends.Backend, "loader", loader)
    return lambda: programs.cache_info().misses


@pytest.mark.parametrize(
    ("shapes", "orders"),
    [
        (20, "CF"),
        (CACHED_PROGRAMS + 1, "C"),
        (CACHED_PROGRAMS // 2 + 1, "CF"),
    ],
)
def test_jobs_in_rotation_are_not_compiled_over_and_over(
    compile_after, compilations, shapes, orders
):
    """Each order of X in memory needs a program of its own."""
    compile_after(1.5 * len(X))
    backend, predictors, counts = backends.select("cpu"), [], []
    for hidden in itertools.islice(itertools.product(range(1, 65), repeat=2), shapes):
        network = multilayer((3, *hidden, 1), ACTIVATIONS["relu"])
        parameters = dict(zip(network.parameters, zeros(network, X.dtype), strict=True))
        predictors.append(Predictor([FittedNetwork(network, parameters)], backend))
    for _ in range(3):
        for predictor, order in itertools.product(predictors, orders):
            predictor.predict(identity, Examples(np.asarray(X, order=order)))
        counts.append(compilations())
    assert counts[2] == counts[1]
    assert counts[2] > 0 or shapes * len(orders) > CACHED_PROGRAMS


def partial_fits():
    model = MLPRegressor(**SMALL)
    for _ in range(8):
        model.partial_fit(X, Y)
    return model


HISTORIES = {
    "fit": lambda: MLPRegressor(**SMALL, max_iter=3).fit(X, Y),
    "scorer": lambda: MLPRegressor(**SMALL, max_iter=2, early_stopping=True, scoring="r2").fit(
        X, Y, X_val=X, y_val=Y
    ),
    "warm start": lambda: MLPRegressor(**SMALL, max_iter=2, warm_start=True).fit(X, Y).fit(X, Y),
    "partial_fit": partial_fits,
    "table": lambda: TabularRegressor(
        hidden_layer_sizes=4, max_iter=2, n_ensemble=2, random_state=0
    ).fit(X, Y),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_a_seed_gives_the_same_bits_whatever_ran_earlier(compile_after, loads, history):
    def outcome():
        loads.clear()
        model = HISTORIES[history]()
        learned = {name: value for name, value in vars(model).items() if name.endswith("_")}
        return sorted(load.compiled for load in loads), learned

    compile_after(3.5 * len(X))
    first = outcome()
    other = MLPRegressor(**SMALL | {"random_state": 1})
    for _ in range(8):
        other.partial_fit(X, Y).predict(X)
    assert [load.compiled for load in loads[-2:]] == [True, True]
    for _ in range(5):
        assert_equal(outcome(), first)
    assert False in first[0]  # Otherwise there was nothing for earlier calls to change.


def test_a_reopened_ensembles_members_all_count_the_same_earlier_rows(forget_usage, monkeypatch):
    """Otherwise the timing of their threads would decide which of them are compiled."""
    model = MLPRegressor(**SMALL, n_ensemble=3, n_threads=1).partial_fit(X, Y)
    forget_usage()
    seen, start = [], Executor.__init__
    monkeypatch.setattr(Executor, "__init__", lambda *given: seen.append(given[4]) or start(*given))
    model.partial_fit(X, Y)
    assert seen == [0, 0, 0]

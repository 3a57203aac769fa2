"""One model that threads share: each call sees one whole model, and no update is lost."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

import ann_accel
from ann_accel import (
    EpochCallback,
    MLPClassifier,
    MLPRegressor,
    Perceptron,
    RNNRegressor,
    TabularClassifier,
    TabularRegressor,
)
from ann_accel.estimators import sharing

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

DEADLOCK_SECONDS = 120
X = np.random.default_rng(0).normal(size=(60, 3))
Y = (X[:, 0] > 0).astype(int)
SMALL = {"hidden_layer_sizes": (4,), "max_iter": 2, "random_state": 0, "jit": False}
MODELS = {
    "classifier": MLPClassifier(**SMALL, standardize=True),
    "regressor": MLPRegressor(**SMALL, standardize=True),
    "ensemble": MLPRegressor(**SMALL, standardize=True, n_ensemble=2),
    "recurrent": RNNRegressor(**SMALL, standardize=True),
    "perceptron": Perceptron(max_iter=2, tol=None, jit=False),
    "tabular classifier": TabularClassifier(**SMALL, n_ensemble=1),
    "tabular regressor": TabularRegressor(**SMALL, n_ensemble=1),
}
INCREMENTAL = [name for name, model in MODELS.items() if hasattr(model, "partial_fit")]


def inputs_for(model):
    return X[:, :, None] if isinstance(model, RNNRegressor) else X


@contextmanager
def paused(model, call):
    """Run `call` on a thread, and hold it where it first asks the model for its backend."""
    reached, resume = threading.Event(), threading.Event()
    original = type(model)._backend

    def backend(*arguments, **options):
        if not reached.is_set():
            reached.set()
            assert resume.wait(DEADLOCK_SECONDS)
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(type(model), "_backend", backend)
        future = pool.submit(call)
        try:
            assert reached.wait(DEADLOCK_SECONDS)
            yield future
        finally:
            resume.set()
        future.result()


@pytest.mark.parametrize(
    ("name", "method"),
    [
        (name, method)
        for name, model in MODELS.items()
        for method in (
            "predict",
            "predict_proba",
            "decision_function",
            "hidden_activations",
            "score",
        )
        if hasattr(model, method) and (name, method) != ("ensemble", "hidden_activations")
    ],
)
def test_a_call_that_a_refit_overtakes_answers_for_the_model_it_began_with(name, method):
    model = clone(MODELS[name])
    given = inputs_for(model)
    arguments = (given, Y) if method == "score" else (given,)
    bound = getattr(model.fit(given, Y), method)
    before = bound(*arguments)
    with paused(model, lambda: bound(*arguments)) as call:
        model.fit(given * 2, 5 - Y)
    assert_array_equal(call.result(), before)
    assert not np.array_equal(bound(*arguments), before)


@pytest.mark.parametrize("name", MODELS)
def test_a_running_fit_blocks_no_reader_and_loses_no_setting(name, tmp_path):
    model = clone(MODELS[name])
    given = inputs_for(model)
    before = model.fit(given, Y).predict(given)
    with paused(model, lambda: model.fit(given, 5 - Y)):
        model.save(tmp_path / "model")
        copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)]
        for each in (model, ann_accel.load(tmp_path / "model"), *copies):
            assert_array_equal(each.predict(given), before)
        for each in (clone(model), *copies):
            assert_array_equal(each.fit(given, Y).predict(given), before)
        model.set_params(max_iter=7)
        model.n_threads = 1
    assert (model.max_iter, model.n_threads) == (7, 1)
    assert_array_equal(model.predict(given), clone(MODELS[name]).fit(given, 5 - Y).predict(given))


@pytest.mark.parametrize("method", ["partial_fit", "fit"])
@pytest.mark.parametrize("name", INCREMENTAL)
def test_overlapping_updates_give_the_model_of_consecutive_ones(name, method):
    shared, alone = (clone(MODELS[name]).set_params(warm_start=True) for _ in range(2))
    given = inputs_for(shared)
    needs_classes = method == "partial_fit" and name in ("classifier", "perceptron")
    options = {"classes": [0, 1]} if needs_classes else {}
    noisy = np.arange(len(X)) % 2
    barrier = threading.Barrier(4)

    def update(_):
        barrier.wait(DEADLOCK_SECONDS)
        getattr(shared, method)(given, noisy, **options)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update, range(24)))
    for _ in range(24):
        getattr(alone, method)(given, noisy, **options)
    answer = "decision_function" if name == "perceptron" else "predict"
    assert shared.t_ == alone.t_
    assert_array_equal(getattr(shared, answer)(given), getattr(alone, answer)(given))


@pytest.mark.parametrize("name", INCREMENTAL)
def test_an_update_leaves_the_state_that_readers_hold_as_it_was(name, execution):
    model = clone(MODELS[name]).set_params(**execution)
    given = inputs_for(model)
    held = sharing.snapshot(model.fit(given, Y))
    before = pickle.dumps(held)
    model.partial_fit(given, 1 - Y)
    assert pickle.dumps(held) == before != pickle.dumps(model)


def test_a_callback_can_read_and_configure_the_model_that_it_follows():
    model = MLPRegressor(**SMALL).fit(X, Y)
    before, seen = model.predict(X), []

    def look(now):
        seen.append(model.predict(X))
        model.set_params(alpha=0.5)
        now.set_callbacks().partial_fit(X, Y)

    model.set_callbacks(EpochCallback(look)).fit(X, -Y)
    assert_array_equal(seen, [before, before])
    assert model.alpha == 0.5
    assert_array_equal(model.predict(X), MLPRegressor(**SMALL).fit(X, -Y).predict(X))


def test_a_callback_that_trains_the_model_is_refused_and_frees_the_lock():
    model = MLPRegressor(**SMALL)
    model.set_callbacks(EpochCallback(lambda _: model.partial_fit(X, Y)))
    with pytest.raises(RuntimeError, match="callback cannot train the model"):
        model.fit(X, Y)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model.set_callbacks().fit, X, Y).result(DEADLOCK_SECONDS).n_iter_ == 2


def test_a_pickle_holds_nothing_of_a_running_fit():
    model = MLPRegressor(**SMALL).set_callbacks(EpochCallback(callable))
    before = pickle.dumps(model)
    with paused(model, lambda: model.fit(X, Y)):
        assert pickle.dumps(model) == before


def test_a_subclass_may_train_inside_its_own_methods():
    class Lazy(MLPRegressor):
        def fit(self, X, y):
            return self.partial_fit(X, y).partial_fit(X, y)

        def predict(self, X):
            self.fit(X, Y)
            return super().predict(X)

    model = Lazy(**SMALL)
    model.predict(X)
    assert model.t_ == 2 * len(X)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")  # Python and polars warn of forking with threads.
@pytest.mark.parametrize("name", ["regressor", "perceptron", "tabular regressor"])
def test_a_child_forked_during_a_fit_can_train_the_model(name):
    model, context = clone(MODELS[name]), multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(model.fit(X, Y).predict(X)))
    with receiver, paused(model, lambda: model.fit(X, Y)):
        with sender:
            child.start()
        try:
            assert receiver.poll(DEADLOCK_SECONDS)
            predictions = receiver.recv()
        finally:
            child.kill()
            child.join()
    assert_array_equal(predictions, model.predict(X))

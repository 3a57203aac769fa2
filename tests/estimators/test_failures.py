"""What a model is left as after an error, an interrupt, or a move to a machine with no GPU."""

import _thread
import contextlib
import io
import pickle
import signal
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from ann_accel import BackendUnavailableError, MLPClassifier, backends
from ann_accel.backends.cuda import device
from ann_accel.training import gradient, trainer
from ann_accel.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ENDLESS = {"max_iter": 10**6, "n_iter_no_change": np.inf, "verbose": True}


@contextlib.contextmanager
def unchanged(model):
    before = pickle.dumps(model)
    yield
    assert pickle.dumps(model) == before


@contextlib.contextmanager
def ctrl_c(delay=0.01):
    """Interrupt the main thread, a moment after a verbose fit has printed its first epoch."""
    timer = threading.Timer(delay, _thread.interrupt_main)

    class Trigger(io.StringIO):
        def write(self, text):
            if timer.ident is None:
                timer.start()
                if not delay:
                    timer.join()
            return len(text)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with contextlib.redirect_stdout(Trigger()), pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("warm_start", [False, True])
@pytest.mark.parametrize("fault", ["short y", "NaN in X", "negative weight", "one row to validate"])
def test_a_refused_refit_changes_nothing(classifier, toy, fault, warm_start):
    model = classifier(warm_start=warm_start).fit(toy.X, toy.labels)
    model.set_params(early_stopping=True, validation_fraction=0.01)
    X, y = (toy.X, toy.labels) if warm_start else (toy.X[:, :2], np.array(list("abcd") * 15))
    arguments = {
        "short y": (X, y[:-1]),
        "NaN in X": (X * np.nan, y),
        "negative weight": (X, y, -np.ones(60)),
        "one row to validate": (X, y),
    }
    with unchanged(model), pytest.raises(ValueError, match=r"samples|NaN|negative"):
        model.fit(*arguments[fault])


@pytest.mark.parametrize("call", ["fit", "warm fit", "partial_fit"])
def test_a_diverging_refit_changes_nothing(regressor, toy, distance, call):
    model = regressor(solver="sgd").fit(toy.X, toy.y)
    model.set_params(learning_rate_init=1e6, warm_start=call == "warm fit")
    with unchanged(model), pytest.raises(ValueError, match="diverged"):
        getattr(model, call.removeprefix("warm "))(toy.X, toy.y)
    model.set_params(learning_rate_init=1e-3).partial_fit(toy.X, toy.y)
    assert distance(model, regressor(solver="sgd", max_iter=6).fit(toy.X, toy.y)) < 1e-14


def test_a_diverging_lbfgs_refit_changes_nothing(regressor, toy):
    model = regressor(solver="lbfgs").fit(toy.X, toy.y)
    with unchanged(model), pytest.raises(ValueError, match="diverged"):
        model.fit(toy.X, toy.y * 1e200)


@pytest.mark.parametrize("warm_start", [False, True])
def test_running_out_of_memory_changes_nothing(classifier, toy, monkeypatch, warm_start):
    model, real_epoch = (
        classifier(warm_start=warm_start).fit(toy.X, toy.labels),
        Trainer._epoch_loss,
    )

    def epoch_then_fail(*arguments):
        real_epoch(*arguments)
        raise MemoryError

    monkeypatch.setattr(Trainer, "_epoch_loss", epoch_then_fail)
    with unchanged(model), pytest.raises(MemoryError):
        model.fit(toy.X, toy.labels if warm_start else toy.labels + 10)


def test_a_failed_first_fit_leaves_the_model_unfitted(classifier, toy):
    model = classifier()
    with unchanged(model), pytest.raises(ValueError, match="samples"):
        model.fit(toy.X, toy.labels[:-1])
    with pytest.raises(NotFittedError):
        model.predict(toy.X)


@pytest.mark.parametrize("sizes", [(10**9,), (10**30,), (4.0,), (0,), (4, -1), ("4",), ((4, 4),)])
def test_impossible_layers_are_refused_by_name(regressor, sizes):
    with pytest.raises(ValueError, match="hidden_layer_sizes"):
        regressor(hidden_layer_sizes=sizes).fit(np.ones((20, 1000)), np.ones(20))


def test_ctrl_c_is_raised_and_keeps_the_weights_of_a_whole_step(regressor, toy, distance):
    options = {"batch_size": 60, "n_iter_no_change": np.inf}
    model = regressor(**ENDLESS | options)
    with ctrl_c():
        model.fit(toy.X, toy.y)
    assert 0 < model.n_iter_ == len(model.loss_curve_)
    # An epoch is one step here, and the interrupt may fall between it and its report.
    epochs = (model.n_iter_, model.n_iter_ + 1)
    assert 0 in [
        distance(model, regressor(max_iter=n, **options).fit(toy.X, toy.y)) for n in epochs
    ]


@pytest.mark.parametrize("options", [{}, {"early_stopping": True}, {"solver": "lbfgs"}], ids=str)
def test_an_interrupted_refit_is_a_whole_model_of_the_new_data(classifier, toy, options):
    model = classifier().fit(toy.X, toy.labels == 0)
    with ctrl_c(delay=0 if options.get("solver") else 0.01):
        model.set_params(**ENDLESS | options).fit(toy.X, toy.labels + 10)
    assert model.classes_.tolist() == [10, 11, 12]
    assert np.isfinite(model.predict_proba(toy.X)).all()
    assert model.predict_proba(toy.X).shape == (60, 3)
    model.set_params(max_iter=1, verbose=False, warm_start=True).fit(toy.X, toy.labels + 10)


def test_ctrl_c_ends_a_search(regressor, toy):
    search = GridSearchCV(regressor(**ENDLESS), {"alpha": [0.1, 1.0]}, cv=2)
    with ctrl_c():
        search.fit(toy.X, toy.y)
    assert not hasattr(search, "cv_results_")


def test_a_cuda_model_loads_without_a_gpu_and_says_how_to_use_it(toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(backends, "_why_no_cuda", device.why_unavailable)
    model = MLPClassifier((4,), max_iter=5, random_state=0).fit(toy.X, toy.labels)
    expected = model.predict_proba(toy.X)
    loaded = pickle.loads(pickle.dumps(model.set_params(backend="cuda")))
    with pytest.raises(BackendUnavailableError, match=r'set_params\(backend="cpu"\)'):
        loaded.predict(toy.X)
    with unchanged(loaded), pytest.raises(BackendUnavailableError):
        loaded.fit(toy.X, toy.labels)
    assert_array_equal(loaded.set_params(backend="cpu").predict_proba(toy.X), expected)


def test_a_pickle_holds_nothing_of_the_device(regressor, toy):
    pickled = pickle.dumps(regressor().fit(toy.X, toy.y))
    assert [name for name in (b"cupy", b"llvmlite", b"ctypes") if name in pickled] == []


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_an_interrupt_before_the_first_step_changes_nothing(monkeypatch, regressor, toy, solver):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    model = regressor(solver=solver).fit(toy.X, toy.y)
    before = pickle.dumps(model)
    for module in (trainer, gradient):
        monkeypatch.setattr(module, "Executor", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(toy.X, -toy.y)
    assert pickle.dumps(model) == before

import pickle
import sys
import threading
import time

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import ann_accel
from ann_accel import EpochCallback, MLPClassifier, MLPRegressor, RNNRegressor, check_gradients
from ann_accel.data import memory
from ann_accel.training import ensemble
from ann_accel.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RESTLESS = {
    "early_stopping": True,
    "learning_rate_init": 0.3,
    "max_iter": 20,
    "n_iter_no_change": 2,
}


@pytest.mark.parametrize(
    "options", [{}, RESTLESS, {"solver": "lbfgs"}, {"dropout": 0.3, "standardize": True}], ids=str
)
def test_each_member_is_the_network_that_its_seed_gives(regressor, toy, distance, options):
    model = regressor(n_ensemble=3, **options).fit(toy.X, toy.y)
    for member in model.estimators_:
        alone = clone(member).fit(toy.X, toy.y)
        assert (distance(member, alone), member.n_iter_) == (0, alone.n_iter_)
    assert len({member.loss_ for member in model.estimators_}) == 3
    assert_allclose(
        model.predict(toy.X), np.mean([m.predict(toy.X) for m in model.estimators_], axis=0)
    )
    assert_array_equal(
        model.predict(toy.X), clone(model).set_params(n_threads=1).fit(toy.X, toy.y).predict(toy.X)
    )


@pytest.mark.parametrize("targets", [lambda t: t.labels + 5, lambda t: t.y > 0, lambda t: t.X > 0])
def test_a_classifier_averages_probabilities(classifier, toy, targets):
    model, X = classifier(n_ensemble=3).fit(toy.X, y := targets(toy)), np.r_[toy.X, toy.X * 1e4]
    p = np.mean([member.predict_proba(X) for member in model.estimators_], axis=0)
    assert_allclose(model.predict_proba(X), p)
    assert_array_equal(
        model.predict(X), p > 0.5 if y.ndim == 2 else model.classes_[p.argmax(axis=1)]
    )
    logs = [member.predict_log_proba(X) for member in model.estimators_]
    assert_allclose(model.predict_log_proba(X), scipy.special.logsumexp(logs, 0, 1 / 3), atol=1e-12)


def test_the_members_share_one_copy_of_the_data_and_one_plan(toy, loads):
    MLPRegressor(n_ensemble=4, max_iter=1, jit=True).fit(toy.X.tolist(), toy.y)
    assert len(loads) == 4
    assert len({(id(load.job.data[0]), load.job.function) for load in loads}) == 1


def test_an_ensemble_carries_on_through_pickles_and_files(regressor, toy, tmp_path):
    X = np.where(np.eye(60, 3), np.nan, toy.X)
    whole, pieces = (regressor(n_ensemble=2, max_iter=3, missing="mean") for _ in range(2))
    pickle.loads(pickle.dumps(pieces.partial_fit(X, toy.y))).partial_fit(X, toy.y).save(
        tmp_path / "m"
    )
    pieces = ann_accel.load(tmp_path / "m").partial_fit(X, toy.y)
    assert_array_equal(pieces.predict(X), whole.fit(X, toy.y).predict(X))
    assert pieces.set_params(precision="float32").predict(X).dtype == np.float32
    with pytest.raises(ValueError, match="2 networks"):
        pieces.set_params(n_ensemble=3).partial_fit(X, toy.y)


def test_a_refit_leaves_nothing_of_the_other_kind(toy):
    model = RNNRegressor(2, max_iter=1).fit(x := toy.X[:, :, None], toy.y)
    assert not any("coefs" in name for name in vars(model.set_params(n_ensemble=2).fit(x, toy.y)))
    assert not hasattr(model.set_params(n_ensemble=1).fit(x, toy.y), "estimators_")


def test_what_needs_one_network_points_to_the_members(toy):
    model = MLPRegressor(n_ensemble=2, max_iter=1).fit(toy.X, toy.y)
    plot = ann_accel.LossCurveDisplay.from_estimator
    for call in (
        lambda m: m.hidden_activations(toy.X),
        MLPRegressor.to_sklearn,
        plot,
        lambda m: check_gradients(m, toy.X, toy.y),
    ):
        with pytest.raises(ValueError, match="estimators_"):
            call(model)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_one_failure_ends_all_members_and_changes_nothing(toy, monkeypatch, error):
    model, epoch, calls = (
        MLPRegressor(n_ensemble=5, max_iter=1).fit(toy.X, toy.y),
        Trainer._epoch_loss,
        [],
    )

    def fail_once(trainer):
        calls.append(trainer)
        if len(calls) == 20:
            raise error
        return epoch(trainer)

    before = pickle.dumps(model.set_params(max_iter=10**9, n_iter_no_change=np.inf))
    monkeypatch.setattr(Trainer, "_epoch_loss", fail_once)
    with pytest.raises(error):
        model.fit(toy.X, toy.y)
    assert pickle.dumps(model) == before
    assert not any("member" in thread.name for thread in threading.enumerate())


def test_every_member_gets_an_even_share_of_max_time(toy, monkeypatch):
    """The clock here advances by one second in each epoch."""
    epochs, epoch = [], Trainer._epoch_loss
    monkeypatch.setattr(Trainer, "_epoch_loss", lambda trainer: epochs.append(0) or epoch(trainer))
    monkeypatch.setattr(time, "monotonic", lambda: float(len(epochs)))
    model = MLPRegressor(n_ensemble=4, n_iter_no_change=np.inf, max_time=20, n_threads=1)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model.fit(toy.X, toy.y)
    assert [member.n_iter_ for member in model.estimators_] == [5, 5, 5, 5]


def test_callbacks_and_the_bar_follow_each_member(toy, capsys, monkeypatch):
    seen = []
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    model = MLPRegressor(n_ensemble=2, max_iter=2, verbose=True).fit(toy.X, toy.y)
    model.set_callbacks(EpochCallback(lambda now: seen.append(now.predict(toy.X)))).fit(
        toy.X, toy.y
    )
    assert_array_equal(seen[1::2], [member.predict(toy.X) for member in model.estimators_])
    assert "Network 2/2, epoch 2/2" in capsys.readouterr().out


def test_an_unseeded_ensemble_resumes_with_its_own_seeds(toy, tmp_path, distance):
    def crash(now):
        crash.calls = getattr(crash, "calls", 0) + 1
        return 1 / (5 - crash.calls) > 9

    options, model = (
        {"checkpoint": tmp_path / "fit", "checkpoint_seconds": 0},
        MLPRegressor(n_ensemble=2, max_iter=3),
    )
    with pytest.raises(ZeroDivisionError):
        clone(model).set_callbacks(EpochCallback(crash)).fit(toy.X, toy.y, **options)
    model.set_callbacks(EpochCallback(crash)).fit(toy.X, toy.y, **options)
    assert crash.calls == 7
    assert [distance(m, clone(m).fit(toy.X, toy.y)) for m in model.estimators_] == [0, 0]
    with pytest.raises(ValueError, match="n_ensemble=2"):
        model.set_params(n_ensemble=3).fit(toy.X, toy.y, **options)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        kind(hidden_layer_sizes=20, n_ensemble=2, max_iter=40, learning_rate_init=0.02)
        for kind in (MLPClassifier, MLPRegressor)
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (MLPRegressor, {"hidden_layer_sizes": (1000, 1000), "n_ensemble": 100}),
        (MLPRegressor, {"hidden_layer_sizes": (1000, 1000), "n_ensemble": 200, "solver": "lbfgs"}),
        (MLPClassifier, {"hidden_layer_sizes": 1, "n_ensemble": 10**12}),
        (RNNRegressor, {"hidden_layer_sizes": 1000, "n_ensemble": np.int32(10**4)}),
        (RNNRegressor, {"feedback": "output", "n_ensemble": 10**7}),
    ],
)
def test_members_that_cannot_all_fit_in_memory_are_refused(toy, monkeypatch, kind, options):
    monkeypatch.setattr(memory, "usable", lambda: 1 << 30)
    model = kind(max_iter=1, n_threads=1, **options)
    X = toy.X[:, :, None] if kind is RNNRegressor else toy.X
    with pytest.raises(ValueError, match=r"may use 1\.0 GiB\. Lower n_ensemble"):
        model.fit(X, toy.labels)
    assert not hasattr(model, "n_features_in_")


def test_only_the_members_in_training_count_with_all_their_copies(toy, monkeypatch):
    member_bytes = 8 * (4 * 1000 + 1001)
    monkeypatch.setattr(ensemble, "SURELY_FITS_BYTES", 0)
    monkeypatch.setattr(memory, "usable", lambda: 40 * member_bytes)
    model = MLPRegressor(hidden_layer_sizes=1000, max_iter=1, n_threads=1, n_ensemble=10)
    assert len(model.fit(toy.X, toy.y).estimators_) == 10
    with pytest.raises(ValueError, match="n_ensemble=13"):
        model.set_params(n_ensemble=13).fit(toy.X, toy.y)

"""When training stops, what it holds out to decide, and what it says about it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import ConvergenceWarning

from ann_accel.training.trainer import Trainer

runs_out = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def trained_rows(classifier, labels, **options):
    """Give each row a feature of its own: only the rows that are trained on move its weights."""
    options = {"hidden_layer_sizes": (), "alpha": 0.0, "early_stopping": True} | options
    slow, fast = (
        classifier(max_iter=1, learning_rate_init=rate, **options).fit(np.eye(60), labels)
        for rate in (0.001, 0.002)
    )
    return (slow.coefs_[0] != fast.coefs_[0]).any(axis=1)


@runs_out
@pytest.mark.parametrize("seed", range(5))
def test_a_rare_third_class_is_stratified(classifier, seed):
    labels = np.repeat([0, 1, 2], [28, 28, 4])
    trained = trained_rows(classifier, labels, validation_fraction=0.25, random_state=seed)
    assert np.bincount(labels[~trained]).tolist() == [7, 7, 1]


@runs_out
@pytest.mark.parametrize("seed", range(5))
def test_the_only_row_of_a_class_is_trained_on(classifier, seed):
    labels = np.repeat([0, 1, 2], [30, 29, 1])
    trained = trained_rows(classifier, labels, validation_fraction=0.5, random_state=seed)
    assert np.bincount(labels[~trained], minlength=3).tolist() == [15, 15, 0]


@runs_out
def test_more_classes_than_held_out_rows_still_split(classifier):
    assert trained_rows(classifier, np.arange(60) % 10).sum() == 54


def test_too_few_held_out_rows_are_refused(regressor, toy):
    with pytest.raises(ValueError, match="validation_fraction"):
        regressor(early_stopping=True, validation_fraction=0.01).fit(toy.X, toy.y)


def test_early_stopping_keeps_the_best_epoch(regressor, toy, distance):
    options = {"early_stopping": True, "learning_rate_init": 0.1, "n_iter_no_change": 3}
    model = regressor(max_iter=500, **options).fit(toy.X, toy.y)
    best = int(np.argmax(model.validation_scores_)) + 1
    assert best < model.n_iter_
    with pytest.warns(ConvergenceWarning):
        assert distance(model, regressor(max_iter=best, **options).fit(toy.X, toy.y)) == 0


def test_divergence_stops_at_once_and_is_named(regressor, toy, capsys):
    model = regressor(solver="sgd", learning_rate_init=1e6, max_iter=200, verbose=True)
    with pytest.raises(ValueError, match="diverged"):
        model.fit(toy.X, toy.y)
    assert capsys.readouterr().out.count("Iteration") <= 2
    assert not hasattr(model, "coefs_")


def test_divergence_is_named_with_one_batch_an_epoch(regressor, toy, capsys):
    options = {"learning_rate_init": 1e6, "batch_size": "auto", "max_iter": 200}
    with pytest.raises(ValueError, match="diverged"):
        regressor(solver="sgd", verbose=True, **options).fit(toy.X, toy.y)
    assert capsys.readouterr().out.count("Iteration") <= 2


@runs_out
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_divergence_is_named_across_one_epoch_calls(regressor, toy, method):
    options = {"learning_rate_init": 1e6, "batch_size": "auto", "max_iter": 1}
    train = getattr(regressor(solver="sgd", warm_start=True, **options), method)
    train(toy.X, toy.y)  # This loss is taken before the only update, so it is still sound.
    with pytest.raises(ValueError, match="diverged"):
        train(toy.X, toy.y)


@pytest.mark.parametrize("batch_size", [16, "auto"])
def test_divergence_under_early_stopping_warns_and_scores_nan(regressor, toy, weights, batch_size):
    options = {"learning_rate_init": 1e6, "batch_size": batch_size, "max_iter": 200}
    model = regressor(solver="sgd", early_stopping=True, **options)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        model.fit(toy.X, toy.y)
    assert model.n_iter_ <= 2
    assert np.isnan(model.validation_scores_[-1])
    assert np.isfinite(weights(model)).all()


@runs_out
def test_one_lucky_epoch_costs_one_cut_of_the_adaptive_rate(regressor, toy, monkeypatch, capsys):
    losses = np.linspace(10, 5, 40)
    losses[2] = 0.1
    scripted = iter(losses.tolist())
    monkeypatch.setattr(Trainer, "_epoch_loss", lambda *_: next(scripted))
    schedule = {"solver": "sgd", "learning_rate": "adaptive", "n_iter_no_change": 2}
    model = regressor(max_iter=40, verbose=True, **schedule).fit(toy.X, toy.y)
    assert capsys.readouterr().out.count("Setting learning rate") == 1
    assert model.n_iter_ == 40


PLATEAU = {"activation": "logistic", "solver": "sgd", "max_iter": 200, "tol": 0.01}


@pytest.mark.parametrize("n_classes", [2, 3])
def test_stopping_on_the_opening_plateau_warns(classifier, toy, n_classes):
    model = classifier(**PLATEAU)
    with pytest.warns(ConvergenceWarning, match="one class"):
        model.fit(toy.X / 100, toy.labels % n_classes)
    assert model.n_iter_ < 200
    assert len(set(model.predict(toy.X / 100))) == 1


def test_a_single_class_is_no_plateau(classifier, toy):
    classifier(**PLATEAU).fit(toy.X, np.zeros(60, int))


def test_a_model_that_has_learned_stops_in_silence(classifier, toy):
    model = classifier(learning_rate_init=0.1, **PLATEAU).fit(toy.X, toy.labels)
    assert model.score(toy.X, toy.labels) > 0.8


@runs_out
@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("first", [0, 16, 32])
def test_a_batch_without_weight_is_skipped(regressor, toy, distance, solver, first):
    weight = np.ones(60)
    weight[first : first + 16] = 0
    kept = weight > 0
    model = regressor(solver=solver, shuffle=False).fit(toy.X, toy.y, weight)
    without = regressor(solver=solver, shuffle=False).fit(toy.X[kept], toy.y[kept])
    assert distance(model, without) < 1e-14
    assert_allclose(model.loss_curve_, without.loss_curve_)


@runs_out
def test_bagging_survives_a_last_batch_of_one_unsampled_row(regressor):
    X = np.random.RandomState(0).standard_normal((201, 3))
    bag = BaggingRegressor(regressor(batch_size="auto"), n_estimators=4, random_state=0)
    assert np.isfinite(bag.fit(X, X @ [1, 2, 3]).predict(X)).all()

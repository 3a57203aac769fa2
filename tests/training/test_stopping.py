"""When training stops, and what it says about it."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from ann_accel.training.trainer import Trainer

runs_out = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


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

"""When training stops, and what it says about it."""

import numpy as np
import pytest
from numpy.testing import assert_equal
from sklearn.exceptions import ConvergenceWarning
from small_problem import CONFIG, dataset, new_state, trained

from ann_accel import MLPRegressor
from ann_accel.core.optimizers import SGD
from ann_accel.core.schedules import Schedule
from ann_accel.training import stopping
from ann_accel.training.callbacks import Callback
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
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_training_recovers_from_a_divergence_once_the_rate_is_lowered(regressor, toy, solver):
    model = regressor(solver=solver, learning_rate_init=1e6, early_stopping=True, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        model.set_params(max_iter=50).fit(toy.X, toy.y)
    model.set_params(learning_rate_init=0.01, early_stopping=False).fit(toy.X, toy.y)
    assert model.score(toy.X, toy.y) > 0.8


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


def scripted(scores, **settings):
    """Train with these validation scores. Return the state, and each epoch's parameters."""
    script, seen = iter(scores), []

    def score(parameters):
        seen.append(parameters)
        return next(script)

    settings |= {"early_stopping": True, "scoring": lambda rows: score, "max_iter": len(scores)}
    return trained(data=dataset(np.arange(12)), **settings), seen


@pytest.mark.parametrize(
    ("scores", "patience", "tol", "last", "best"),
    [
        ([1, 2, 3, 4, 5], 0, 0.0, 5, 5),
        ([1, 3, 2, 2, 2, 9], 2, 0.0, 5, 2),
        ([1, 3, 2, 2, 4, 2, 2, 2, 9], 2, 0.0, 8, 5),  # A better score restores all the patience.
        ([1, 1.4, 1.8, 2.2, 9], 2, 0.5, 4, 4),  # Small gains do not add up, but are kept.
        ([1, 1.5, 2, 2.5, 0, 9], 0, 0.5, 5, 4),  # A gain of exactly tol counts.
        ([2, 2, 2, 9], 1, 0.1, 3, 1),
        ([1, np.nan, np.nan, 9], 1, 0.0, 3, 1),
    ],
)
def test_patience_on_scripted_scores(scores, patience, tol, last, best):
    state, seen = scripted(scores, patience=patience, tol=tol)
    assert_equal(state.history.scores, scores[:last])
    assert_equal(state.parameters, seen[best - 1])
    assert state.history.is_finished == (last < len(scores))


def test_the_adaptive_schedule_cuts_the_rate_until_it_is_too_small():
    schedule = Schedule(2e-5, "adaptive")  # Two cuts take it below the least rate of 1e-6.
    state, _ = scripted([1] * 20, optimizer=SGD, schedule=schedule, patience=1, tol=0.1)
    assert (state.optimizer.rate_cuts, len(state.history.scores)) == (2, 1 + 3 * 2)


@pytest.mark.parametrize(
    ("loss", "largest_weight", "expected"),
    [
        (np.nan, 1, True),
        (np.inf, 1, True),
        (1e9, 1e5, True),
        (3, 1e11, True),
        (1e9, 1, False),  # New data can raise the loss so.
        (1, 1e11, False),
        (3, 1e5, False),
    ],
)
def test_finite_numbers_diverge_only_if_loss_and_weights_both_grow(loss, largest_weight, expected):
    assert stopping.has_diverged(loss, 1.0, lambda: largest_weight) == expected


@pytest.mark.parametrize("best", [None, [np.ones(1)]])
def test_divergence_is_an_error_unless_there_are_weights_to_go_back_to(best):
    state, first = new_state(), [np.zeros(1)]
    state.history.losses, state.history.best_parameters = [1.0, np.nan], best
    epoch = stopping.EpochResult(-np.inf, True, lambda: [np.array([np.nan])], first)
    assert not stopping.divergence(epoch._replace(has_diverged=False), state, CONFIG, Callback())
    with pytest.raises(ValueError, match=r"diverged in epoch 2.*non-finite"):
        stopping.divergence(epoch, state, CONFIG, Callback())
    assert stopping.divergence(epoch, state, CONFIG._replace(early_stopping=True), Callback())
    assert state.history.best_parameters is (best or first)
    assert ("best epoch" if best else "started with") in state.history.warning


def test_a_new_rule_takes_effect_in_train_and_in_the_estimators(monkeypatch, toy):
    def has_halved(epoch, state, config, callback):
        return -epoch.score < state.history.losses[0] / 2

    losses = np.array(trained(max_iter=30).history.losses)
    monkeypatch.setattr(stopping, "STOPPING_RULES", stopping.STOPPING_RULES.copy())
    stopping.STOPPING_RULES.append(has_halved)
    state = trained(max_iter=30)
    assert state.history.losses == losses[: np.argmax(losses < losses[0] / 2) + 1].tolist()
    assert state.warnings == []
    *_, before, last = curve = MLPRegressor(random_state=0).fit(toy.X, toy.y).loss_curve_
    assert last < curve[0] / 2 <= before

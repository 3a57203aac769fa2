"""Warm starts and partial_fit go on as one longer fit would have."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ann_accel.datasets import sampler
from ann_accel.estimators import attributes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

OPTIMIZER_OPTIONS = [{}, {"solver": "sgd"}, {"solver": "sgd", "learning_rate": "invscaling"}]
COPIERS = {"pickle": lambda model: pickle.loads(pickle.dumps(model)), "deepcopy": copy.deepcopy}


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("options", OPTIMIZER_OPTIONS, ids=str)
def test_five_one_epoch_calls_equal_one_fit(regressor, toy, distance, options, method):
    whole = regressor(max_iter=5, **options).fit(toy.X, toy.y)
    stepped = regressor(max_iter=1, warm_start=method == "fit", **options)
    for _ in range(5):
        getattr(stepped, method)(toy.X, toy.y)
    assert distance(stepped, whole) < 1e-14
    assert_allclose(stepped.loss_curve_, whole.loss_curve_, rtol=1e-14)
    assert stepped.t_ == whole.t_ == 300


def test_partial_fit_carries_on_from_fit(classifier, toy, distance):
    stepped = classifier(max_iter=4).fit(toy.X, toy.labels).partial_fit(toy.X, toy.labels)
    assert distance(stepped, classifier(max_iter=5).fit(toy.X, toy.labels)) < 1e-14


@pytest.mark.parametrize("options", OPTIMIZER_OPTIONS, ids=str)
def test_a_new_learning_rate_is_honoured(regressor, toy, weights, options):
    def second_step(rate):
        model = regressor(batch_size=60, momentum=0.0, **options).partial_fit(toy.X, toy.y)
        before = weights(model)
        return weights(model.set_params(learning_rate_init=rate).partial_fit(toy.X, toy.y)) - before

    assert_allclose(second_step(1e-5), second_step(1e-3) / 100, rtol=1e-6, atol=1e-15)


@pytest.mark.parametrize("repeats", [1, 30], ids=["short order", "long order"])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_trains_on_like_the_original_and_apart_from_it(
    regressor, toy, weights, copier, repeats
):
    X, y = np.tile(toy.X, (repeats, 1)), np.tile(toy.y, repeats)
    model = regressor(max_iter=2).fit(X, y)
    before, twin = weights(model), COPIERS[copier](model)
    twin.partial_fit(X, y).partial_fit(X, y)
    assert_array_equal(weights(model), before)
    assert len(model.loss_curve_) == 2
    model.partial_fit(X, y).partial_fit(X, y)
    assert_array_equal(weights(twin), weights(model))
    assert twin.loss_curve_ == model.loss_curve_
    assert not np.array_equal(weights(model), before)


def test_endless_partial_fits_keep_a_bounded_history(regressor, toy, monkeypatch):
    monkeypatch.setattr(attributes, "PARTIAL_FIT_HISTORY", 20)
    model, losses, sizes = regressor(batch_size="auto"), [], []
    for row in range(300):
        losses.append(model.partial_fit(toy.X[[row % 60]], toy.y[[row % 60]]).loss_)
        sizes.append(len(pickle.dumps(model)))
    assert model.loss_curve_ == losses[-20:]
    assert model.t_ == 300
    assert sizes[-1] - sizes[20] < 16  # Only the counters have more digits.


def test_partial_fit_follows_an_early_stopped_fit_once_the_flag_is_off(regressor, toy):
    model = regressor(early_stopping=True).fit(toy.X, toy.y)
    with pytest.raises(ValueError, match="partial_fit does not support early_stopping"):
        model.partial_fit(toy.X, toy.y)
    model.set_params(early_stopping=False).partial_fit(toy.X, toy.y)
    assert len(model.loss_curve_) == 6
    assert model.best_loss_ == model.loss_


def test_a_warm_fit_can_turn_early_stopping_on(regressor, toy):
    model = regressor(warm_start=True).fit(toy.X, toy.y)
    model.set_params(early_stopping=True).fit(toy.X, toy.y)
    assert (len(model.loss_curve_), len(model.validation_scores_)) == (10, 5)
    assert model.best_validation_score_ == max(model.validation_scores_)
    assert model.best_loss_ is None


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("factor", [100, -1])
def test_a_warm_fit_on_new_targets_gets_new_patience(regressor, toy, factor, early_stopping):
    options = {"n_iter_no_change": 3, "tol": 0.0, "early_stopping": early_stopping}
    model = regressor(warm_start=True, learning_rate_init=0.02, max_iter=60, **options)
    history = list(model.fit(toy.X, toy.y).loss_curve_)
    model.set_params(max_iter=10, learning_rate_init=1e-3).fit(toy.X, factor * toy.y)
    assert model.n_iter_ == 10
    assert model.loss_curve_[:-10] == history
    if early_stopping:
        scores = model.validation_scores_
        assert model.best_validation_score_ == max(scores[-10:]) < max(scores[:-10])
    else:
        assert model.best_loss_ == min(model.loss_curve_[-10:]) > min(history)


@pytest.mark.parametrize("second", ["adam", "sgd", "lbfgs"])
@pytest.mark.parametrize("first", ["adam", "sgd", "lbfgs"])
def test_a_warm_fit_can_change_solver(regressor, toy, first, second):
    model = regressor(solver=first, warm_start=True, max_iter=3).fit(toy.X, toy.y)
    before = model.score(toy.X, toy.y)
    assert model.set_params(solver=second).fit(toy.X, toy.y).score(toy.X, toy.y) > before


@pytest.mark.parametrize("sizes", [(5,), (4, 4), ()])
def test_a_warm_fit_refuses_other_layers(regressor, toy, sizes):
    model = regressor(warm_start=True).fit(toy.X, toy.y)
    with pytest.raises(ValueError, match="hidden_layer_sizes"):
        model.set_params(hidden_layer_sizes=sizes).fit(toy.X, toy.y)


def test_partial_fit_refuses_another_number_of_targets(regressor, toy):
    one, two = toy.y, np.column_stack([toy.y, -toy.y])
    for first, second in [(two, one), (one, two)]:
        with pytest.raises(ValueError, match="y's columns"):
            regressor().partial_fit(toy.X, first).partial_fit(toy.X, second)


def test_a_warm_fit_refuses_other_classes(classifier, toy):
    model = classifier(warm_start=True).fit(toy.X, toy.labels)
    with pytest.raises(ValueError, match="same classes"):
        model.fit(toy.X, toy.labels + 1)


def test_the_dtype_may_change_between_partial_fits(regressor, toy, distance):
    narrow = toy.X.astype(np.float32)
    mixed = regressor().partial_fit(toy.X, toy.y).partial_fit(narrow, toy.y)
    plain = regressor().partial_fit(toy.X, toy.y).partial_fit(narrow.astype(float), toy.y)
    assert distance(mixed, plain) == 0


def test_edits_to_the_weights_reach_predictions(regressor, toy):
    model = regressor().fit(toy.X, toy.y)
    before = model.predict(toy.X)
    model.intercepts_[-1] += 1
    assert_allclose(model.predict(toy.X), before + 1)
    model.coefs_[-1][:] = 0
    assert_allclose(model.predict(toy.X), model.intercepts_[-1][0])
    model.coefs_ = [np.eye(4, 3).T, [[1], [1], [1], [0]]]
    model.intercepts_ = [np.zeros(4, np.float32), [0]]
    assert_allclose(model.predict(toy.X), np.maximum(toy.X, 0).sum(axis=1))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_edits_to_the_weights_reach_training(regressor, toy, method):
    model = regressor(warm_start=True, max_iter=1, batch_size=60).fit(toy.X, toy.y)
    for array in model.coefs_ + model.intercepts_:
        array[...] = 0
    assert getattr(model, method)(toy.X, toy.y).loss_ == pytest.approx(np.mean(toy.y**2) / 2)


@pytest.mark.parametrize("shape", [(3, 5), (2, 4), (12,)])
def test_weights_of_the_wrong_shape_are_refused(regressor, toy, shape):
    model = regressor().fit(toy.X, toy.y)
    model.coefs_[0] = np.zeros(shape)
    with pytest.raises(ValueError, match="coefs_"):
        model.predict(toy.X)
    with pytest.raises(ValueError, match="coefs_"):
        model.partial_fit(toy.X, toy.y)


def test_shuffling_can_be_turned_off_between_calls(regressor, toy):
    model = regressor(solver="sgd", momentum=0).partial_fit(toy.X, toy.y)
    fresh = regressor(solver="sgd", momentum=0, shuffle=False).partial_fit(toy.X, toy.y)
    fresh.coefs_, fresh.intercepts_ = model.coefs_, model.intercepts_
    model.set_params(shuffle=False).partial_fit(toy.X, toy.y)
    assert_array_equal(model.coefs_[0], fresh.partial_fit(toy.X, toy.y).coefs_[0])


def test_pickling_between_partial_fits_draws_nothing_again(monkeypatch, regressor, toy):
    model = regressor().partial_fit(toy.X, toy.y).partial_fit(toy.X, toy.y)
    shuffles, shuffle = [], sampler.RowOrder.shuffle
    monkeypatch.setattr(
        sampler.RowOrder, "shuffle", lambda *given: shuffles.append(shuffle(*given))
    )
    model = pickle.loads(pickle.dumps(model)).partial_fit(toy.X, toy.y)
    assert (model.t_, len(shuffles)) == (180, 1)

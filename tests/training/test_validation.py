"""Validation sets, `scoring`, and the validation loss."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import get_scorer, log_loss, mean_pinball_loss

from ann_accel import MLPClassifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

WEIGHT = np.arange(20) % 3
RESTLESS = {"early_stopping": True, "learning_rate_init": 0.3, "max_iter": 12}


@pytest.fixture
def data(toy):
    X, y = pd.DataFrame(toy.X, columns=list("abc")), np.array(list("xyz"))[toy.labels]
    return {"X": X[20:], "y": y[20:], "X_val": X[:20], "y_val": y[:20], "sample_weight_val": WEIGHT}


@pytest.mark.parametrize("scoring", [None, "loss", "f1_macro", "roc_auc_ovr"])
def test_the_best_epoch_by_the_score_is_kept(classifier, data, scoring):
    model = classifier(scoring=scoring, dropout=0.2, alpha=1.0, **RESTLESS).fit(**data)
    name = {None: "accuracy", "loss": "neg_log_loss"}.get(scoring, scoring)
    score = get_scorer(name)(model, data["X_val"], data["y_val"], sample_weight=WEIGHT)
    assert_allclose([model.best_validation_score_, max(model.validation_scores_)], score)
    loss = log_loss(data["y_val"], model.predict_proba(data["X_val"]), sample_weight=WEIGHT)
    assert_allclose(model.validation_loss_curve_[np.argmax(model.validation_scores_)], loss)
    assert model.t_ == 40 * model.n_iter_


def test_a_callable_decides_when_to_stop(regressor, toy):
    seen = []

    def scoring(model, X, y):
        seen.append((model.predict(X).shape, set(y) <= set(toy.y)))
        return [np.nan, 1.0, 3.0, 2.0, 2.0, 9.0][len(seen) - 1]

    options = RESTLESS | {"n_iter_no_change": 1, "standardize": True}
    model = regressor(scoring=scoring, **options).fit(toy.X, toy.y)
    assert (model.n_iter_, model.best_validation_score_, set(seen)) == (5, 3.0, {((6,), True)})


def test_without_early_stopping_a_validation_set_is_only_watched(classifier, data, distance):
    watched = classifier().fit(**data)
    assert distance(watched, classifier().fit(data["X"], data["y"])) == 0
    assert len(watched.validation_loss_curve_) == len(watched.validation_scores_) == 5


def test_a_quantile_model_stops_on_its_own_loss(regressor, toy):
    model = regressor(loss="quantile", quantile=0.9, **RESTLESS)
    model.fit(toy.X, toy.y, X_val=toy.X[:20], y_val=toy.y[:20])
    loss = mean_pinball_loss(toy.y[:20], model.predict(toy.X[:20]), alpha=0.9)
    assert_allclose(model.best_validation_score_, -loss)


def test_validation_rows_are_filled_like_any_to_be_predicted(regressor, toy):
    X_val = np.where(np.eye(20, 3), np.nan, toy.X[:20])
    model = regressor(missing="drop", standardize=True)
    model.fit(toy.X, toy.y, X_val=X_val, y_val=toy.y[:20])
    assert_allclose(model.validation_scores_[-1], model.score(X_val, toy.y[:20]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: {"y_val": None}, "both X_val and y_val"),
        (lambda d: {"X_val": None, "y_val": None}, "both X_val and y_val"),
        (lambda d: {"y_val": d["y_val"][1:]}, "validation set.*inconsistent"),
        (lambda d: {"y_val": ["w"] * 20}, "validation set.*classes"),
        (lambda d: {"X_val": d["X_val"][["c", "b", "a"]]}, "validation set.*feature names"),
        (lambda d: {"X_val": d["X_val"] * np.nan}, "X_val contains NaN"),
        (lambda d: {"sample_weight_val": 0 * WEIGHT}, "validation set.*zero"),
    ],
)
def test_a_bad_validation_set(data, change, message):
    with pytest.raises(ValueError, match=message):
        MLPClassifier().fit(**data | change(data))


def test_class_weights_reach_the_default_score_but_no_scorer(classifier, data):
    weight = WEIGHT * np.where(data["y_val"] == "x", 9, 1)
    for scoring, expected in ((None, weight), ("accuracy", WEIGHT)):
        model = classifier(class_weight={"x": 9}, scoring=scoring).fit(**data)
        assert_allclose(
            model.validation_scores_[-1], model.score(data["X_val"], data["y_val"], expected)
        )

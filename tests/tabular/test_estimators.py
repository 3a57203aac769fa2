import pickle
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import ann_accel
from ann_accel import TabularClassifier, TabularRegressor
from ann_accel.tabular import recipe
from ann_accel.training.trainer import Trainer

QUICK = {"n_ensemble": 2, "max_iter": 12, "hidden_layer_sizes": 16, "random_state": 0}


def held_out_score(X, y, **options):
    n = len(y) * 4 // 5
    return TabularRegressor(**QUICK | options).fit(X[:n], y[:n]).score(X[n:], y[n:])


@pytest.mark.filterwarnings("ignore:Values far")
def test_it_learns_steps_in_skewed_numbers_among_useless_ones(random):
    X = np.exp(3 * random.normal(size=(2000, 12))) + 1e9
    assert held_out_score(X, 1e6 * (X[:, 0] > 1e9 + 1) * (X[:, 1] < 1e9 + 20)) > 0.93


def test_it_learns_integer_codes_weekdays_and_missingness(random):
    codes, days = random.integers(200, size=5000), random.integers(18000, 20000, 5000)
    X = pd.DataFrame(
        {"code": codes * 7, "day": days.astype("M8[D]"), "x": random.choice([1, np.nan], 5000)}
    )
    y = random.normal(size=200)[codes] + 2 * (days % 7 == 0) + X["x"].isna()
    assert held_out_score(X, y) > 0.92


@pytest.mark.filterwarnings("ignore:Column")
def test_very_many_categories_need_few_units_and_leak_nothing(random):
    shops = random.zipf(1.1, 30_000) % 10**6
    X = pd.DataFrame({"shop": shops.astype(str), "id": np.arange(len(shops)).astype(str)})
    y, options = (
        shops % 2 + random.normal(size=len(shops)),
        {"categorical_features": [0, 1], "max_iter": 3},
    )
    model = TabularRegressor(**QUICK | options).fit(X[:25_000], y[:25_000])
    assert len(model.networks_[0][0]) < 600
    score = model.score(X[25_000:], y[25_000:])
    # The best linear estimate shrinks each shop's mean by the ratio of the variances, 1 to 1/4.
    seen = pd.Series(y[:25_000] - 0.5).groupby(shops[:25_000])
    shrunk = (seen.sum() / (seen.count() + 4)).reindex(shops[25_000:], fill_value=0) + 0.5
    assert score > 0.75 * r2_score(y[25_000:], shrunk) > 0
    assert 1 - 2 * model.validation_loss_ == pytest.approx(
        score, abs=0.04
    )  # A leak would raise it.


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {"x": random.normal(size=300), "kind": random.choice(list("abcdefghijklmnop"), 300)}
    )
    return X, np.array(["low", "mid", "top"])[np.digitize(X["x"] + (X["kind"] < "h"), [0, 1])]


def test_every_execution_gives_the_same_model(execution, data):
    ours, reference = (
        TabularClassifier(**QUICK | {"max_iter": 2}, **e).fit(*data) for e in (execution, {})
    )
    assert_allclose(ours.predict_proba(data[0]), reference.predict_proba(data[0]), atol=2e-3)


def test_it_is_saved_and_pickled_whole(data, tmp_path):
    X = data[0].assign(day=np.arange(300).astype("M8[D]"))
    (model := TabularClassifier(**QUICK).fit(X, data[1])).save(tmp_path / "model")
    for loaded in (ann_accel.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert model.score(X, data[1]) > 0.7


def test_rows_of_no_weight_have_no_say_and_heavy_ones_have_more(data):
    X, y = data
    spoiled = pd.concat([X, X.assign(x=1e9, kind="new")])
    weighted = TabularClassifier(**QUICK).fit(spoiled, [*y, *y[::-1]], np.arange(600) < 300)
    plain, heavy = (TabularClassifier(**QUICK).fit(X, y, w) for w in (None, 1 + 50 * (y == "mid")))
    assert_array_equal(weighted.predict_proba(X), plain.predict_proba(X))
    assert heavy.predict_proba(X)[:, 1].mean() > plain.predict_proba(X)[:, 1].mean() + 0.1


def test_a_validation_set_picks_the_epoch(data):
    X, y = data
    model = TabularClassifier(**QUICK | {"n_ensemble": 1}).fit(
        X, y, X_val=X[["kind", "x"]], y_val=y[::-1]
    )
    assert_allclose(model.validation_loss_, log_loss(y[::-1], model.predict_proba(X)), rtol=1e-5)
    assert model.validation_loss_ < 1.3  # Later epochs do far worse on these wrong labels.
    with pytest.raises(ValueError, match=r"validation set.*'kind'"):
        model.fit(X, y, X_val=X[["x"]], y_val=y)


@pytest.mark.parametrize(
    "option",
    [
        {"n_ensemble": 3},
        {"hidden_layer_sizes": ()},
        {"max_iter": 5},
        {"learning_rate_init": 0.1},
        {"dropout": 0},
        {"weight_decay": 9},
        {"random_state": 1},
    ],
    ids=str,
)
def test_each_option_has_an_effect(data, option):
    a, b = (TabularClassifier(**QUICK | o).fit(*data).predict_proba(data[0]) for o in (option, {}))
    assert abs(a - b).max() > 1e-3


@pytest.mark.parametrize(("epochs", "kept"), [(3, (1, 3)), (13, (2, 6)), (30, (1, 12))])
def test_max_time_keeps_the_best_that_is_finished(data, monkeypatch, capsys, epochs, kept):
    done, epoch = [], Trainer._epoch_loss
    monkeypatch.setattr(Trainer, "_epoch_loss", lambda self: done.append(0) or epoch(self))
    monkeypatch.setattr(time, "monotonic", lambda: len(done))
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = TabularClassifier(**QUICK, max_time=epochs, n_threads=1, verbose=True).fit(*data)
    assert (len(model.networks_), model.n_iter_) == kept
    assert capsys.readouterr().out.count("loss = ") == epochs


def test_several_targets_and_a_table_of_constants(random):
    X = random.normal(size=(150, 2))
    assert TabularRegressor(random_state=0).fit(X, X * [1, 1e5]).score(X, X * [1, 1e5]) > 0.95
    assert_allclose(TabularRegressor(**QUICK).fit(0 * X, X[:, 0] + 9).predict(X[:1]), 9, atol=0.3)


def test_larger_tables_get_fewer_epochs_and_networks():
    plans = [
        recipe.within_budget(recipe.Recipe(), n, (20, 400), 1, {}) for n in (10**3, 10**5, 10**7)
    ]
    assert [(plan.members, plan.epochs > 3) for plan in plans] == [(8, True), (2, True), (2, False)]
    with pytest.raises(ValueError, match="limit is 2048"):
        TabularRegressor().fit(np.ones((2, 2049)), [0, 1])


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([kind(**QUICK) for kind in (TabularClassifier, TabularRegressor)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_copies_of_a_row_do_not_flatter_the_validation_loss(random):
    X = random.normal(size=(300, 5))
    y = X[:, 0] + random.normal(size=300) > 0
    assert (
        TabularClassifier(n_ensemble=2, random_state=0)
        .fit(X.repeat(4, 0), y.repeat(4))
        .validation_loss_
        > 0.4
    )


def test_many_categories_decide_many_classes(random):
    codes = random.integers(200, size=2000)
    X = pd.DataFrame({"name": [f"n{code}" for code in codes]})
    assert (
        TabularClassifier(n_ensemble=2, random_state=0).fit(X, codes % 30).score(X, codes % 30)
        > 0.95
    )

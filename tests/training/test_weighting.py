"""Training descends the weighted loss of the whole data, however the rows fall into batches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.ensemble import BaggingRegressor

import ann_accel
from ann_accel import (
    MLPClassifier,
    MLPRegressor,
    RNNClassifier,
    RNNRegressor,
    TabularRegressor,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ROWS, RATE = 1200, 1e-10
_random = np.random.default_rng(0)
X = _random.normal(size=(ROWS, 3))
RARE, SORTED = np.arange(ROWS) % 300 == 0, np.arange(ROWS) < ROWS // 2
y = X[:, 0] + 5.0 * RARE + SORTED
# At so low a rate, an epoch's steps add up to one step along the sum of their gradients.
CREEPING = {"solver": "sgd", "momentum": 0, "learning_rate_init": RATE, "alpha": 0.5}
CREEPING |= {"hidden_layer_sizes": 4, "max_iter": 1, "random_state": 0}


def direction(model, data, targets, weight, n_rows=ROWS):
    """Return an epoch's mean step over the rate, without the L2 term, and its loss."""
    slow, fast = (
        clone(model).set_params(alpha=0, learning_rate_init=rate).fit(data, targets, weight)
        for rate in (RATE, 2 * RATE)
    )
    moved = [a - b for a, b in zip(fast.intercepts_, slow.intercepts_, strict=True)]
    return np.concatenate(moved) / RATE * model.batch_size / n_rows, slow.loss_


WEIGHTS = {
    "a rare heavy class": (np.where(RARE, 299.0, 1.0), 100, True),
    "mostly zeros": (1.0 * (np.arange(ROWS) % 50 == 0), 20, True),
    "huge numbers": (np.where(RARE, 1e200, 1e198), 100, True),
    "mild weights, a row a batch": (np.where(SORTED, 1.0, 1.3), 1, True),
    "sorted rows": (np.where(SORTED, 1.0, 3.0), 200, False),
}


@pytest.mark.parametrize("case", WEIGHTS)
def test_an_epoch_follows_the_gradient_of_the_whole_data(execution, case):
    weight, batch_size, shuffle = WEIGHTS[case]
    model = MLPRegressor(**CREEPING, **execution, batch_size=batch_size, shuffle=shuffle)
    ours, loss = direction(model, X, y, weight)
    whole, whole_loss = direction(model.set_params(batch_size=ROWS), X, y, weight)
    assert_allclose(ours, whole, atol=1e-4)
    assert loss == pytest.approx(whole_loss, rel=1e-5)


@pytest.mark.parametrize("case", ["a rare heavy class", "sorted rows"])
def test_so_does_an_epoch_that_is_streamed(tmp_path, case):
    weight, _, shuffle = WEIGHTS[case]
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = MLPRegressor(**CREEPING, batch_size=20, shuffle=shuffle, max_memory=20_000)
    ours, _ = direction(model, mapped, y, weight)
    assert_allclose(ours, direction(model.set_params(batch_size=ROWS), X, y, weight)[0], atol=1e-4)


def test_so_does_an_epoch_with_a_weight_for_each_time_step():
    data, weight = X.reshape(-1, 4, 3), np.where(RARE, 299.0, 1.0).reshape(-1, 4)
    model = RNNRegressor(**CREEPING, batch_size=10, clip_norm=None, target_per="step")
    ours, _ = direction(model, data, y.reshape(-1, 4), weight, len(data))
    model.set_params(batch_size=len(data))
    assert_allclose(ours, direction(model, data, y.reshape(-1, 4), weight, len(data))[0], atol=1e-4)


def test_balanced_classes_count_equally_however_rare_one_is():
    model = MLPClassifier((), class_weight="balanced", batch_size=50, random_state=0)
    model.set_params(learning_rate_init=0.003, max_iter=100, n_iter_no_change=100)
    assert model.fit(0 * X, RARE).predict_proba(0 * X[:1])[0, 1] == pytest.approx(0.5, abs=0.05)


def test_a_table_predicts_the_weighted_mean_where_its_columns_say_nothing():
    rare = np.arange(6000) % 200 == 0
    table = (np.arange(6000) // 200 % 2)[:, None]
    model = TabularRegressor(n_ensemble=2, hidden_layer_sizes=4, random_state=0)
    model.fit(table, 1.0 * rare, np.where(rare, 199.0, 1.0))
    assert model.predict(table).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("rows_a_call", [1, 40])
@pytest.mark.parametrize("omits_ones", [False, True])
def test_weights_count_across_calls_to_partial_fit(tmp_path, rows_a_call, omits_ones):
    """Calls take turns with the targets 0 and 1, which weigh 1 and 9."""
    settings = CREEPING | {"hidden_layer_sizes": (), "learning_rate_init": 0.02}
    model, data = MLPRegressor(**settings), np.zeros((rows_a_call, 1))
    for call in range(400):
        target = np.full(rows_a_call, call % 2)
        model.partial_fit(data, target, None if omits_ones and not call % 2 else 1 + 8 * target)
        if call == 390:
            model.save(tmp_path / "model")
            model = ann_accel.load(tmp_path / "model")
    assert model.predict(data)[0] == pytest.approx(0.9, abs=0.01)


def test_the_scale_of_a_fits_weights_does_not_reach_later_calls():
    model = MLPRegressor(**CREEPING | {"learning_rate_init": 0.01, "alpha": 0})
    heavy, plain = (clone(model).fit(X, y, weight) for weight in (np.full(ROWS, 1024.0), None))
    assert_allclose(heavy.partial_fit(X, -y).coefs_[0], plain.partial_fit(X, -y).coefs_[0])


def test_weights_may_grow_over_a_stream():
    model = MLPRegressor(**CREEPING | {"learning_rate_init": 0.01, "alpha": 0, "batch_size": ROWS})
    for call in range(300):
        model.partial_fit(X, X[:, 0], np.full(ROWS, 1.5**call))
    assert model.score(X, X[:, 0]) > 0.95


def test_clipping_leaves_a_rare_class_its_weight():
    model = RNNClassifier(2, class_weight="balanced", learning_rate_init=0.003, random_state=0)
    model.set_params(max_iter=60, n_iter_no_change=60, learning_rate="cosine", jit=True)
    blank = np.zeros((ROWS, 1, 1))
    assert model.fit(blank, RARE).predict_proba(blank[:1])[0, 1] == pytest.approx(0.5, abs=0.1)


def test_weights_that_decay_below_float32(regressor, toy):
    model = regressor(alpha=0, shuffle=False, batch_size=5)
    model.fit(toy.X.astype(np.float32), toy.y, sample_weight=0.1 ** np.arange(60.0)[::-1])
    assert np.isfinite(model.loss_curve_).all()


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


def test_bagging_survives_a_last_batch_of_one_unsampled_row(regressor):
    X = np.random.RandomState(0).standard_normal((201, 3))
    bag = BaggingRegressor(regressor(batch_size="auto"), n_estimators=4, random_state=0)
    assert np.isfinite(bag.fit(X, X @ [1, 2, 3]).predict(X)).all()

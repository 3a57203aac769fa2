import pickle

import numpy as np
import pytest

from ann_accel import MLPClassifier, MLPRegressor, Network, check_gradients
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.layers import Dense
from ann_accel.core.losses import LOSSES

random = np.random.default_rng(0)
X, labels = random.normal(size=(8, 3)), np.arange(8) % 3
Y = np.eye(3)[labels]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", [name for name, entry in ACTIVATIONS.items() if entry.slope])
def test_every_activation_and_cost(execution, activation, loss):
    net = Network([3, 5, 4, 3], activation, loss, random_state=0, **execution)
    result = check_gradients(net, X, Y, alpha=1.0)
    assert result.relative_error < 1e-8
    assert result.n_checked == sum(theta.size for theta in net.thetas)


def test_a_wrong_slope_is_caught(execution, monkeypatch):
    wrong = ACTIVATIONS["tanh"]._replace(slope=lambda xp, z, a: 1.0 - a)
    monkeypatch.setitem(ACTIVATIONS, "tanh", wrong)
    result = check_gradients(Network([3, 5, 3], "tanh", random_state=0, **execution), X, Y)
    assert result.relative_error > 1e-2
    assert (result.worst_layer, result.layer_errors[1] < 1e-8) == (0, True)


def test_the_worst_layer_is_named(monkeypatch):
    right = Dense.gradient

    def wrong_in_the_middle(layer, xp, p, cache, dy):
        return right(layer, xp, p, cache, 2 * dy if (layer.fan_in, layer.fan_out) == (5, 4) else dy)

    net = Network([3, 5, 4, 3], random_state=0)
    assert check_gradients(net, X, Y).relative_error < 1e-8
    monkeypatch.setattr(Dense, "gradient", wrong_in_the_middle)
    assert "worst is layer 1" in str(check_gradients(net, X, Y))


@pytest.mark.parametrize(("distance", "skipped"), [(0.0, 1), (3e-6, 0)])
def test_a_kink_is_stepped_around_or_skipped(distance, skipped):
    net = Network([3, 5, 3], "relu", random_state=0)
    net.thetas[0][0, 0] = distance
    result = check_gradients(net, np.r_[X, [[0, 0, 0]]], np.r_[Y, Y[:1]])
    assert (result.relative_error < 1e-8, result.n_skipped) == (True, skipped)


def test_a_saturated_network_passes():
    net = Network([3, 5, 3], "relu", "log_loss", random_state=0)
    assert check_gradients(net, 1000 * X, Y, step=1e-7).relative_error < 1e-6


def test_a_large_network_is_sampled():
    result = check_gradients(Network([3, 300, 300, 3], random_state=0), X, Y, max_parameters=10)
    assert (result.n_checked, result.relative_error < 1e-7) == (53, True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (MLPClassifier(), np.array(["a", "b", "c"])[labels]),
        (MLPClassifier(loss="squared_error"), labels > 0),
        (MLPClassifier(), Y),
        (MLPRegressor(), Y),
        (MLPRegressor("poisson"), labels),
    ],
)
def test_a_fitted_float32_estimator_is_checked_in_float64_and_left_alone(execution, estimator, y):
    estimator.set_params(hidden_layer_sizes=6, max_iter=3, alpha=0.5, random_state=0, **execution)
    before = pickle.dumps(estimator.fit(X.astype(np.float32), y))
    assert check_gradients(estimator, X, y, sample_weight=labels + 1).relative_error < 1e-8
    assert pickle.dumps(estimator) == before


def test_other_models_are_refused():
    with pytest.raises(TypeError, match="not str"):
        check_gradients("model", X, Y)
    with pytest.raises(ValueError, match="not fitted"):
        check_gradients(MLPClassifier(), X, labels)


def test_a_layer_that_cannot_be_checked_is_not_called_correct():
    net = Network([np.zeros((3, 4)), np.ones((3, 4))], "relu")
    result = check_gradients(net, X, Y, max_parameters=np.int64(50))
    assert np.isnan(result.layer_errors[0])
    assert "12 on a kink" in str(result)

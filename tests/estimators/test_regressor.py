"""The regressor's losses, and the way from its hidden layers to its predictions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ann_accel import check_gradients

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"loss": "absolute_error"}, 50),
        ({"loss": "quantile", "quantile": 0.9}, 90),
        ({"loss": "huber", "huber_delta": 10.0}, 50),
        ({"loss": "huber", "huber_delta": 1e4}, 59),
    ],
)
def test_each_loss_finds_its_own_centre(regressor, options, expected):
    y = np.append(np.arange(100.0), 1009)
    schedule = {"learning_rate": "cosine", "learning_rate_init": 3, "n_iter_no_change": 999}
    model = regressor(hidden_layer_sizes=(), batch_size=101, max_iter=300, **schedule, **options)
    assert_allclose(model.fit(np.zeros((101, 1)), y).predict([[0]]), expected, atol=0.2)
    assert check_gradients(model, np.ones((9, 1)), y[::12]).relative_error < 1e-8


@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "silu", "gelu"])
def test_hidden_activations_lead_to_the_prediction(regressor, toy, activation):
    options = {"activation": activation, "standardize": True, "dropout": 0.5}
    model = regressor(hidden_layer_sizes=(5, 4), **options).fit(toy.X, toy.y)
    last, first = model.hidden_activations(toy.X), model.hidden_activations(toy.X, layer=0)
    outputs = (last @ model.coefs_[2] + model.intercepts_[2]) * model.target_scale_
    assert_allclose(outputs[:, 0] + model.target_mean_, model.predict(toy.X), atol=1e-12)
    assert (first.shape, first.min() < 0) == ((60, 5), True)
    with pytest.raises(ValueError, match="2 hidden layers"):
        model.hidden_activations(toy.X, layer=2)

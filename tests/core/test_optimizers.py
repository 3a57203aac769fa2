"""Weight decay, and what it takes to add an optimiser."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_weight_decay_is_decoupled_and_spares_biases(regressor, toy, solver):
    options = {"solver": solver, "batch_size": 60, "max_iter": 1, "learning_rate_init": 0.1}
    start, plain, decayed = (
        regressor(**options | extra).fit(toy.X, toy.y)
        for extra in ({"learning_rate_init": 1e-30}, {}, {"weight_decay": 2.0})
    )
    for j in range(2):
        assert_allclose(decayed.coefs_[j], plain.coefs_[j] - 0.2 * start.coefs_[j], atol=1e-14)
        assert_array_equal(decayed.intercepts_[j], plain.intercepts_[j])

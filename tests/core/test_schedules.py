"""Learning-rate schedules."""

import numpy as np
import pytest

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_the_cosine_schedule(regressor, toy, distance, solver):
    options = {"solver": solver, "batch_size": 30, "shuffle": False, "weight_decay": 0.5}
    scheduled = regressor(learning_rate="cosine", learning_rate_init=0.01, **options)
    by_hand = regressor(**options)
    for step in range(10):
        rows = slice(step % 2 * 30, step % 2 * 30 + 30)
        by_hand.set_params(learning_rate_init=0.005 * (1 + np.cos(np.pi * step / 10)))
        by_hand.partial_fit(toy.X[rows], toy.y[rows])
    assert distance(scheduled.fit(toy.X, toy.y), by_hand) < 1e-12


def test_partial_fit_follows_the_cosine_and_starts_it_again(regressor, toy, distance):
    whole = regressor(learning_rate="cosine", warm_start=True, dropout=0.1)
    pieces = regressor(learning_rate="cosine", dropout=0.1)
    for _ in range(10):
        pieces.partial_fit(toy.X, toy.y)
    assert distance(pieces, whole.fit(toy.X, toy.y).fit(toy.X, toy.y)) < 1e-12

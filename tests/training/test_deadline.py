"""`max_time`, on a clock that the tests control."""

import itertools
import time

import pytest
from sklearn.exceptions import ConvergenceWarning

from ann_accel.training import batches

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def clock(monkeypatch):
    """Makes each look at the clock take a second."""
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_max_time_ends_a_fit(regressor, toy, clock, solver):
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = regressor(solver=solver, max_iter=999, max_time=14).fit(toy.X, toy.y)
    assert 1 < model.n_iter_ <= 14


def test_max_time_ends_a_long_epoch(regressor, toy, clock, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_BATCHES", 1)
    model = regressor(max_time=2.5).fit(toy.X, toy.y)
    assert (model.n_iter_, model.t_) == (1, 32)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model.partial_fit(toy.X, toy.y)

"""Prediction warns of values that are unlike those in training."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ann_accel import TabularRegressor
from ann_accel.data.tables import Table
from ann_accel.tabular.parser import TableParser

QUICK = {"n_ensemble": 1, "max_iter": 4, "hidden_layer_sizes": 8, "random_state": 0}


@pytest.fixture(scope="module")
def complete():
    area = np.linspace(20, 200, 200)
    X = pd.DataFrame({"area": area, "day": area.astype("M8[D]"), "town": ["a", "b"] * 100})
    return TabularRegressor(**QUICK).fit(X, area), X


@pytest.mark.parametrize("area", [-40, 260, 370])
def test_a_value_well_outside_the_range_gets_a_warning(complete, area):
    model, X = complete
    with pytest.warns(UserWarning, match="far outside.*column 'area'"):
        far = model.predict(X.assign(area=area))
    assert_array_equal(far, model.predict(X.assign(area=np.clip(area, 10, 210))))


@pytest.mark.parametrize(
    ("usual", "sentinel", "far"),
    [
        (list(range(100)), 999_999, -50),
        (list(range(100)), -9999, 150),
        ([f"2020-01-{day:02}" for day in range(1, 31)], "9999-12-31", "2019-01-01"),
    ],
)
def test_a_sentinel_does_not_widen_the_margin_of_the_range(infer, usual, sentinel, far):
    X = pd.DataFrame({"c": [*usual, sentinel]})
    schema = infer(X).schema
    for later, n_notes in ((X, 0), (pd.DataFrame({"c": [far]}), 1)):
        reader = TableParser(schema, Table(later), "the model")
        reader.read()
        assert sum("far outside" in note for note in reader.notes) == n_notes


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
@pytest.mark.parametrize("gap", [None, np.nan, ""])
@pytest.mark.parametrize("name", ["area", "day", "town"])
def test_a_complete_column_that_is_now_empty_gets_a_warning(complete, name, gap, rows):
    model, X = complete
    with pytest.warns(UserWarning, match=f"'{name}' had no missing values in training") as seen:
        model.predict(X.assign(**{name: gap})[rows])
    assert len(seen) == 1
    assert np.isfinite(model.predict(X.assign(**{name: X[name].mask(X.index < 9)}))).all()

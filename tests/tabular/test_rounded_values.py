"""A value that was rounded, as to float32, still matches its value in training."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ann_accel import TabularRegressor
from ann_accel.data.tables import Table
from ann_accel.tabular.categories import UNSEEN
from ann_accel.tabular.parser import TableParser

QUICK = {"n_ensemble": 1, "max_iter": 4, "hidden_layer_sizes": 8, "random_state": 0}
ROUNDINGS = {
    "float32": lambda X: X.astype("f"),
    "an ulp up": lambda X: np.nextafter(X, np.inf),
    "an ulp down": lambda X: np.nextafter(X, -np.inf),
    "seven digits": lambda X: X.map(lambda value: f"{value:.7g}"),
}


@pytest.mark.parametrize("listed", [None, [0]])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_rounding_the_input_does_not_lose_a_values_mean(random, dtype, listed):
    shops = random.integers(100, size=2000)
    X = pd.DataFrame({"latitude": np.linspace(-3, 42, 100)[shops] + np.pi})
    y = random.normal(size=100)[shops]
    model = TabularRegressor(**QUICK | {"max_iter": 12}, categorical_features=listed)
    expected = model.fit(X.astype(dtype), y).predict(X)
    assert model.score(X, y) > 0.7
    for rounded in ROUNDINGS.values():
        assert_allclose(model.predict(rounded(X).astype(float)), expected, atol=1e-3)


def test_a_neighbouring_code_does_not_get_a_known_ones_mean(random):
    shops = random.integers(100, size=2000)
    X = 10**7 + 1000 * shops[:, None]
    model = TabularRegressor(**QUICK | {"max_iter": 12}).fit(X, random.normal(size=100)[shops])
    assert model.predict(X + 1).std() < 0.5 * model.predict(X).std()


def test_values_that_differ_by_rounding_in_training_are_one_value():
    X = np.resize([0.1, 0.3, 0.1 + 0.2, 0.5, 0.7], (200, 1))
    model = TabularRegressor(**QUICK).fit(X, np.arange(200) % 5)
    assert_allclose(*model.predict([[0.3], [0.1 + 0.2]]), atol=1e-5)


@pytest.mark.parametrize(("first", "later"), ["df", "fd", "qf", "fq"])
def test_large_codes_keep_their_category_in_float32(infer, random, first, later):
    codes = random.integers(10**8, 10**9, size=(50, 1))
    builder = infer(codes.astype(first), [0])
    reader = TableParser(builder.schema, Table(codes.astype(later)), "the model")
    assert_array_equal(reader.read().codes, builder.parsed.codes)


def test_a_large_code_does_not_get_a_neighbours_category(infer):
    schema = infer(np.array([[2**30 + 1], [2**30 + 2], [2**29 + 1]]), [0]).schema
    for later in (np.array([[2**29]]), np.array([[2**30]], "f")):
        assert TableParser(schema, Table(later), "the model").read().codes[0, 0] == UNSEEN

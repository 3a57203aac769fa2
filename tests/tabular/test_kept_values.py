"""Which training values a model keeps, and how later values are compared with them."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ann_accel
from ann_accel import TabularClassifier, TabularRegressor
from ann_accel.data.tables import Table
from ann_accel.tabular.folds import duplicate_groups
from ann_accel.tabular.schema_builder import SchemaBuilder

QUICK = {"n_ensemble": 1, "max_iter": 4, "hidden_layer_sizes": 8, "random_state": 0}
HERE = Path(__file__).parent


@pytest.fixture
def random():
    return np.random.default_rng(0)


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


def sources(X, y):
    return duplicate_groups(SchemaBuilder(Table(X), [], slice(None)).readings, y[:, None])


@pytest.mark.parametrize("kind", ["answers", "an address and one answer", "numeric targets"])
def test_oversampled_text_rows_are_copies(random, kind):
    X = pd.DataFrame({j: random.choice(list("uvwxyz"), 800) for j in range(12)})
    if kind == "an address and one answer":
        X = X[[0]].assign(address=[f"{i}@example.org" for i in range(800)])
    y = random.normal(size=800) if kind == "numeric targets" else (np.arange(800) < 50).astype(int)
    rows = np.append(np.arange(800), random.integers(50, size=700))
    assert_array_equal(sources(X.iloc[rows], y[rows]), rows)


@pytest.mark.parametrize("noise", [0, 0.2])
def test_repeated_observations_of_a_product_are_not_copies(random, noise):
    products = random.integers(200, size=3000)
    X = pd.DataFrame({name: [f"{name}{p}" for p in products] for name in ("name", "code", "url")})
    y = (products % 2) ^ (random.random(3000) < noise)
    assert_array_equal(sources(X, y), np.arange(3000))


def test_rare_values_are_in_no_file(random, tmp_path):
    n = 3000
    shops = random.integers(60, size=n)
    X = pd.DataFrame(
        {
            "email": [f"secret{i // 3}@example.org" for i in range(n)],
            "shop": [f"secret shop {i // 4}" if i < 80 else f"s{s}" for i, s in enumerate(shops)],
            "amount": [f"secret note {i}" if i < 9 else f"{i}.5" for i in range(n)],
            "account": np.where(np.arange(n) < 2, 30_123.0, 1000 * shops),
        }
    )
    rows = np.append(np.arange(n), np.zeros(20, int))  # Oversampling does not make a value common.
    with pytest.warns(UserWarning, match="'email'|'amount'"):
        model = TabularRegressor(**QUICK).fit(X.iloc[rows], random.normal(size=60)[shops][rows])
    model.save(tmp_path / "model")
    for content in ((tmp_path / "model").read_bytes(), pickle.dumps(model)):
        assert b"s59" in content
        assert np.float64(30_000).tobytes() in content
        assert b"secret" not in content
        assert np.float64(30_123).tobytes() not in content


def test_long_text_is_kept_as_a_digest(tmp_path):
    kinds = np.arange(200) % 4
    X = pd.DataFrame({"terms": ["очень хорошо " * 9000 + str(kind) for kind in kinds]})
    TabularClassifier(n_ensemble=1, hidden_layer_sizes=16, random_state=0).fit(X, kinds).save(
        path := tmp_path / "model"
    )
    assert path.stat().st_size < 20_000
    assert_array_equal(ann_accel.load(path).predict(X), kinds)


def test_rare_categories_are_expected_and_a_flood_of_new_ones_is_not():
    X = pd.DataFrame({"town": [f"t{i if i < 60 else i % 3}" for i in range(300)]})
    model = TabularRegressor(**QUICK).fit(X, np.arange(300) % 3)
    assert_array_equal(model.predict(X)[10], model.predict(X)[11])
    with pytest.warns(UserWarning, match="'town' has categories.*saw rarely.*'Atlantis'"):
        model.predict(X.assign(town="Atlantis"))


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


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
@pytest.mark.parametrize("gap", [None, np.nan, ""])
@pytest.mark.parametrize("name", ["area", "day", "town"])
def test_a_complete_column_that_is_now_empty_gets_a_warning(complete, name, gap, rows):
    model, X = complete
    with pytest.warns(UserWarning, match=f"'{name}' had no missing values in training") as seen:
        model.predict(X.assign(**{name: gap})[rows])
    assert len(seen) == 1
    assert np.isfinite(model.predict(X.assign(**{name: X[name].mask(X.index < 9)}))).all()


@pytest.mark.filterwarnings("ignore:Column")
def test_the_first_releases_schema_and_features_open_from_a_pickle():
    """They were pickled after a prediction, with their caches, beside the matrix that they made."""
    schema, features, cells, expected = pickle.loads(
        (HERE.parent / "io/formats/0.1-schema-and-features.pickle").read_bytes()
    )
    model = TabularRegressor()
    model._schema, model._features = schema, features
    assert_array_equal(model._matrix(Table(np.array(cells, object)))[0], expected)

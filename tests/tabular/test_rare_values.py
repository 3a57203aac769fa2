"""A model keeps no value that is rare or long, since it may identify a person."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import ann_accel
from ann_accel import TabularClassifier, TabularRegressor

QUICK = {"n_ensemble": 1, "max_iter": 4, "hidden_layer_sizes": 8, "random_state": 0}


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

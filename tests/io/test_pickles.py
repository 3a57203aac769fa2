"""A pickle names only public classes and holds versioned content, so internals are free to move."""

import copy
import pickle
import pickletools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, is_classifier

import ann_accel
from ann_accel.io import storage

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FOLDER = Path(__file__).with_name("formats")
cases = SimpleNamespace(**runpy.run_path(str(FOLDER / "make.py")))
PUBLIC = [getattr(ann_accel, name) for name in ann_accel.__all__]
# `formats/make_version.py` pickles these cases in each format version from 2 on.
KEPT = [
    "classifier-partial",
    "classifier-ensemble",
    "regressor-warm",
    "perceptron-partial",
    "elman",
    "tabular-regressor",
]


def fitted(name):
    model, X, y = cases.PICKLES[name]()
    if "partial" in name:
        classes = {"classes": np.unique(y)} if is_classifier(model) else {}
        return model.partial_fit(X, y, **classes).partial_fit(X, y)
    return model if "unfitted" in name else cases.fit(model, X, y)


def our_names_in(data):
    """Return the package's classes and functions that a pickle of protocol 3 imports."""
    names = {name for opcode, name, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    return {name for name in names if name.startswith("ann_accel")}


@pytest.mark.parametrize("name", cases.PICKLES)
def test_a_pickle_names_only_public_classes(name):
    model = fitted(name)
    if "unfitted" not in name:
        cases.outputs(model, cases.PICKLES[name]()[1])  # This fills any caches.
    names = our_names_in(pickle.dumps(model, protocol=3))
    assert names
    assert names <= {f"{each.__module__} {each.__name__}" for each in PUBLIC}


def test_the_cases_cover_every_estimator():
    classes = (each for each in PUBLIC if isinstance(each, type))
    estimators = {each for each in classes if issubclass(each, BaseEstimator)}
    assert len(estimators) >= 7
    assert estimators <= {type(case()[0]) for case in cases.PICKLES.values()}


@pytest.mark.parametrize("name", KEPT)
@pytest.mark.parametrize("version", range(2, storage.VERSION + 1))
def test_every_format_version_predicts_and_trains_on(version, name):
    """`test_release_files.py` has version 1, whose results these must still give."""
    model = pickle.loads((FOLDER / f"{version}-{name}.pickle").read_bytes())
    _, X, y = cases.PICKLES[name]()
    with np.load(FOLDER / "0.1/expected.npz") as expected:
        assert_allclose(cases.outputs(model, X), expected[f"{name}.outputs"], atol=1e-9)
        if "tabular" not in name:
            weights = cases.weights(cases.train_on(name, model, X, y))
            assert_allclose(weights, expected[f"{name}.weights"], atol=1e-9)


@pytest.mark.parametrize("name", [*KEPT, "classifier-unfitted"])
def test_a_pickle_of_a_newer_version_is_refused(name, monkeypatch):
    model, newer = fitted(name), storage.VERSION + 1
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", newer)
        data = pickle.dumps(model)
    with pytest.raises(ValueError, match=f"pickle has format version {newer}.*Upgrade ann_accel"):
        pickle.loads(data)


class WithOwnAttributes(ann_accel.MLPRegressor):
    def fit(self, X, y):
        self._features = self._schema = self._encoder = self._network = ["its own"]
        return super().fit(X, y)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_subclasss_private_attributes_are_copied_as_they_are():
    model = copy.deepcopy(WithOwnAttributes(max_iter=1).fit(np.eye(2), [0, 1]))
    assert model._features == model._schema == ["its own"]

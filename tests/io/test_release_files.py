"""What release 0.1 pickled or checkpointed must keep opening, predicting and training the same."""

import pickle
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import ann_accel

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    # scikit-learn warns of any pickle of its own estimators that another version wrote.
    pytest.mark.filterwarnings(
        "ignore:Trying to unpickle estimator (Pipeline|StandardScaler) "
        ":sklearn.exceptions.InconsistentVersionWarning"
    ),
]

FOLDER = Path(__file__).with_name("formats") / "0.1"
cases = SimpleNamespace(**runpy.run_path(str(FOLDER.with_name("make.py"))))
with np.load(FOLDER / "expected.npz") as archive:
    EXPECTED = dict(archive)


def unpickled(name):
    if name == "pipeline":
        return joblib.load(FOLDER / "pipeline.joblib")
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_as_released(actual, key):
    """Compare up to rounding, since processors differ."""
    in_float32 = key.startswith(("tabular-classifier", "regressor-sgd"))
    assert_allclose(actual, EXPECTED[key], rtol=0, atol=1e-5 if in_float32 else 1e-9, err_msg=key)


def assert_behaves_as_released(name, model):
    _, X, y = cases.PICKLES[name]()
    if "unfitted" not in name:
        assert_as_released(cases.outputs(model, X), f"{name}.outputs")
    if "tabular" not in name:  # They have neither partial_fit nor a warm start.
        assert_as_released(cases.weights(cases.train_on(name, model, X, y)), f"{name}.weights")


@pytest.mark.parametrize("name", cases.PICKLES)
def test_a_pickle_predicts_and_trains_on_as_in_the_release(name):
    assert_behaves_as_released(name, unpickled(name))


@pytest.mark.parametrize("name", cases.PICKLES)
def test_a_pickle_can_be_pickled_again(name):
    assert_behaves_as_released(name, pickle.loads(pickle.dumps(unpickled(name))))


# A model file holds one fitted estimator, without its callbacks.
NOT_SAVEABLE = {"network", "pipeline", "classifier-unfitted", "classifier-callback"}


@pytest.mark.parametrize("name", [name for name in cases.PICKLES if name not in NOT_SAVEABLE])
def test_a_pickle_can_be_saved_and_loaded(name, tmp_path):
    unpickled(name).save(tmp_path / "model")
    assert_behaves_as_released(name, ann_accel.load(tmp_path / "model"))


@pytest.mark.parametrize("name", [name for name in cases.PICKLES if name != "network"])
def test_a_pickle_has_its_parameters_and_can_be_cloned(name):
    new = cases.PICKLES[name]()[0]
    assert repr(clone(unpickled(name))).split(" at 0x")[0] == repr(new).split(" at 0x")[0]


def test_a_pickle_keeps_its_labels_and_column_names():
    model = unpickled("classifier-frame")
    assert model.classes_.tolist() == ["007", "b", "é"]
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(cases.FRAME.rename(columns={"b": "other"}))


def test_an_unfitted_pickle_is_still_unfitted():
    with pytest.raises(NotFittedError):
        unpickled("classifier-unfitted").predict(cases.X)


@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_checkpoint_resumes_as_in_the_release(name, tmp_path):
    for file in FOLDER.glob(f"{name}.checkpoint*"):
        shutil.copy(file, tmp_path)
    model, X, y, options = cases.CHECKPOINTS[name]()
    epochs = []
    model.set_callbacks(ann_accel.EpochCallback(lambda now: epochs.append(now.n_iter_)))
    model.fit(X, y, checkpoint=tmp_path / f"{name}.checkpoint", **options)
    assert epochs == ([3, 4, 1, 2, 3, 4] if name == "ensemble" else [3, 4])
    assert_as_released(cases.weights(model), f"{name}.resumed")

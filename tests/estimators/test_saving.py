import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.exceptions import NotFittedError

import ann_accel
from ann_accel import MLPClassifier, MLPRegressor, Perceptron, RNNClassifier, RNNRegressor
from ann_accel.io import storage

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.sin(np.arange(180.0) ** 2).reshape(60, 3)
Y, CODES = X @ [1, 2, 3], np.arange(60) % 3
FRAME = pd.DataFrame(np.where(np.eye(60, 3), np.nan, X), columns=["größe", '=1+"2"', "a\nb"])
SEQUENCES = [X[i : i + 1 + i % 4] for i in range(30)]
TINY = {"hidden_layer_sizes": (4,), "batch_size": 16, "max_iter": 3, "random_state": 0}
EXTRAS = {"missing": "median", "standardize": True, "dropout": 0.1, "early_stopping": True}

# tests/io/formats/make_version.py saves these in each format version.
CASES = {
    "classifier": lambda: (
        MLPClassifier(**TINY, **EXTRAS),
        FRAME,
        np.array(["é", "b", "007"])[CODES],
    ),
    "regressor": lambda: (MLPRegressor("huber", **TINY, solver="sgd"), X.astype("f"), X),
    "perceptron": lambda: (Perceptron(penalty="l1", class_weight={np.int64(1): 2.5}), X, CODES),
    "elman": lambda: (RNNClassifier(**TINY), SEQUENCES, CODES[:30] > 0),
    "jordan": lambda: (
        RNNRegressor(**TINY, feedback="output", standardize=True),
        SEQUENCES,
        SEQUENCES,
    ),
}
TABLE = FRAME.assign(kind=[f"k{i % 15}" for i in range(60)], day=np.arange(60).astype("M8[D]"))
CASES["ensemble"] = lambda: (MLPRegressor(**TINY, n_ensemble=2), X, Y)
MORE = {
    "lbfgs": lambda: (
        MLPRegressor(**TINY | {"hidden_layer_sizes": np.array([2])}, solver="lbfgs"),
        X,
        Y,
    ),
    "labels": lambda: (
        MLPClassifier(**TINY, n_iter_no_change=np.inf),
        X,
        scipy.sparse.csr_array(X > 0),
    ),
    "huge": lambda: (MLPClassifier(**TINY), X, np.array([2**70, 1, 2], object)[CODES]),
    "dates": lambda: (MLPClassifier(**TINY), X, CODES.astype("datetime64[D]")),
    "generator": lambda: (MLPRegressor(**TINY | {"random_state": np.random.RandomState(1)}), X, Y),
}


def answers(model, X):
    outputs = getattr(model, "predict_proba", getattr(model, "decision_function", model.predict))(X)
    return np.concatenate(outputs) if isinstance(outputs, list) else outputs


def attributes(model):
    return {
        name: value
        for name, value in vars(model).items()
        if name.endswith("_") and name != "estimators_"
    }


@pytest.mark.parametrize("case", CASES | MORE)
def test_a_saved_model_predicts_and_trains_on_with_the_same_bits(execution, tmp_path, case):
    model, X, y = (CASES | MORE)[case]()
    model.set_params(**execution).fit(X, y).save(path := tmp_path / "model")
    loaded = ann_accel.load(path)
    assert repr(loaded).split(" at 0x")[0] == repr(model).split(" at 0x")[0]
    for _ in range(2):
        assert_equal(attributes(loaded), attributes(model))
        assert_array_equal(answers(loaded, X), answers(model, X), strict=True)
        assert type(loaded.predict(X)) is type(model.predict(X))
        for each in (loaded, model):
            each.set_params(warm_start=True).fit(X, y)
    assert [file.name for file in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_every_format_version_opens(version, case):
    loaded = ann_accel.load(
        Path(__file__).parents[1] / "io/formats" / f"{version}-{case}.safetensors"
    )
    model, X, y = CASES[case]()
    assert_allclose(answers(loaded, X), answers(model.fit(X, y), X), atol=1e-5)
    trained = (answers(m.set_params(warm_start=True).fit(X, y), X) for m in (loaded, model))
    assert_allclose(*trained, atol=1e-5)


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_every_format_version_of_a_table_opens(version):
    """Its recipe may change, so the answers were saved beside it."""
    folder = Path(__file__).parents[1] / "io/formats"
    loaded = ann_accel.load(folder / f"{version}-table.safetensors")
    assert_allclose(loaded.predict(TABLE), np.loadtxt(folder / f"{version}-table.txt"), atol=1e-4)


@pytest.fixture
def saved(tmp_path):
    MLPRegressor(**TINY).fit(X, Y).save(path := tmp_path / "model.safetensors")
    return path


def rewrite(path, **changes):
    """Change the metadata, with a checksum that fits."""
    tensors, metadata = (
        safetensors.numpy.load_file(path),
        safetensors.safe_open(path, "np").metadata(),
    )
    metadata |= {name: change(metadata[name]) for name, change in changes.items()}
    metadata["sha256"] = storage._digest(metadata["content"], tensors)
    path.write_bytes(safetensors.numpy.save(tensors, metadata))


def test_the_file_is_plain_safetensors_with_no_training_data(saved):
    assert safetensors.numpy.load_file(saved)["attributes.coefs_.0"].shape == (3, 4)
    assert json.loads(safetensors.safe_open(saved, "np").metadata()["content"])
    assert not any(number.tobytes() in saved.read_bytes() for number in (*X[1:].flat, *Y))


def test_damage_anywhere_is_refused(saved):
    whole = saved.read_bytes()
    for place in range(0, len(whole), 37):
        flipped = bytearray(whole)
        flipped[place] ^= 1
        for damaged in (whole[:place], flipped):
            saved.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"model\.safetensors"):
                ann_accel.load(saved)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.write_bytes(pickle.dumps(MLPRegressor())), "not an ann_accel model"),
        (lambda p: safetensors.numpy.save_file({"w": X}, p), "safetensors file, but no"),
        (lambda p: rewrite(p, version=lambda _: str(storage.VERSION + 1)), "newer.*Upgrade"),
        (lambda p: rewrite(p, kind=lambda _: "checkpoint"), "holds a checkpoint"),
        (lambda p: rewrite(p, content=lambda c: c.replace("MLPRegressor", "Path")), "Path"),
        (lambda p: rewrite(p, content=lambda c: c.replace('"t_"', '"predict"')), "predict"),
        (lambda p: rewrite(p, content=lambda c: c.replace('"tuple"', '"call"')), "unknown type"),
    ],
)
def test_other_files_are_refused(saved, spoil, message):
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        ann_accel.load(saved)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(storage.os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*not saved"):
        MLPRegressor(**TINY).fit(X, -Y).save(saved)
    assert [file.read_bytes() for file in saved.parent.iterdir()] == [before]


def test_saving_keeps_a_link_and_a_files_mode(saved):
    saved.chmod(0o600)
    (link := saved.with_name("link")).symlink_to(saved)
    Perceptron().fit(X, Y > 0).sparsify().save(str(link))
    assert scipy.sparse.issparse(ann_accel.load(saved).coef_)
    assert (link.is_symlink(), saved.stat().st_mode & 0o777) == (True, 0o600)


def test_what_holds_code_is_not_saved(saved):
    with pytest.warns(UserWarning, match="scoring"):
        ann_accel.load(saved, scoring=lambda *_: 0).save(saved)
    assert ann_accel.load(saved).scoring is None
    with pytest.raises(TypeError, match="subclass"):
        type("MLPRegressor", (MLPRegressor,), {})(**TINY).fit(X, Y).save(saved)
    with pytest.raises(NotFittedError):
        MLPRegressor().save(saved)
    with pytest.raises(FileNotFoundError):
        ann_accel.load(saved.with_name("absent"))


def test_a_model_moves_off_a_gpu_that_is_not_there(saved):
    expected = ann_accel.load(saved).predict(X)
    ann_accel.load(saved, backend="cuda:99").save(saved)
    with pytest.warns(UserWarning, match="now uses the CPU"):
        assert_array_equal(ann_accel.load(saved).predict(X), expected)

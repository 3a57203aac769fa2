import itertools
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from ann_accel import EpochCallback, MLPRegressor, RNNRegressor, files
from ann_accel.datasets import dataset
from ann_accel.io import storage
from ann_accel.training import batches, trainer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.sin(np.arange(1800.0) ** 2).reshape(600, 3)
Y = X @ [1, 2, 3]
WHOLE_NUMBERS = np.round(X * 8), np.round(Y * 8)  # the same to the bit on every processor
TINY = {"hidden_layer_sizes": (4,), "batch_size": 32, "max_iter": 6, "random_state": 0}


class Crash(Exception):
    pass


def crashed(model, epoch, *data, **options):
    """Lose the process while it ends this epoch."""

    def crash(now):
        if now.n_iter_ == epoch:
            raise Crash

    with pytest.raises(Crash):
        model.set_callbacks(EpochCallback(crash)).fit(*data, **{"checkpoint_seconds": 0} | options)


def resumed(model, *data, **options):
    """Return the model's attributes, and the epochs that this call ran."""
    epochs = []
    model.set_callbacks(EpochCallback(lambda now: epochs.append(now.n_iter_))).fit(*data, **options)
    return {name: value for name, value in vars(model).items() if name.endswith("_")}, epochs


OPTIONS = [
    {},
    {"early_stopping": True, "standardize": True, "learning_rate_init": 0.5},
    {"dropout": 0.2, "learning_rate": "cosine", "precision": "float32"},
    {"solver": "sgd", "learning_rate": "adaptive", "tol": 9, "n_iter_no_change": 1},
    {"solver": "sgd", "learning_rate": "invscaling", "shuffle": False},
    {"max_memory": 1 << 14, "early_stopping": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_resumed_fit_has_the_bits_of_an_unbroken_one(execution, tmp_path, options):
    np.save(tmp_path / "X.npy", np.c_[X, X])
    data, path = (np.load(tmp_path / "X.npy", mmap_mode="r"), Y), tmp_path / "fit"
    models = [MLPRegressor(**TINY | options | execution) for _ in range(5)]
    expected, _ = resumed(models[0], *data)
    crashed(models[1], 3, *data, checkpoint=path)
    crashed(models[2], 5, *data, checkpoint=path)
    assert_equal(resumed(models[3], *data, checkpoint=path), (expected, [5, 6]))
    assert_equal(resumed(models[4], *data, checkpoint=path), (expected, []))
    after = (resumed(m.set_params(warm_start=True), *data)[0] for m in (models[0], models[4]))
    assert_equal(*after)


@pytest.mark.parametrize("epoch", [3, 6])
def test_the_switch_to_compiled_code_falls_in_the_same_epoch(tmp_path, monkeypatch, loads, epoch):
    monkeypatch.setattr(
        trainer, "TRAINING", trainer.TRAINING._replace(compiling=0.002, compiling_matrix=0)
    )
    monkeypatch.setattr(trainer, "epochs_to_come", lambda losses, *_: 10**6 * (len(losses) == 3))
    expected, _ = resumed(MLPRegressor(**TINY | {"max_iter": 9}), X, Y)
    assert [load.compiled for load in loads] == [False, True]
    crashed(MLPRegressor(**TINY | {"max_iter": 9}), epoch, X, Y, checkpoint=tmp_path / "fit")
    assert_equal(
        resumed(MLPRegressor(**TINY | {"max_iter": 9}), X, Y, checkpoint=tmp_path / "fit")[0],
        expected,
    )


def test_an_unseeded_recurrent_fit_resumes_its_own_draws(tmp_path):
    data, settings = (
        (X.reshape(-1, 4, 3), Y[3::4]),
        TINY | {"random_state": None, "early_stopping": True},
    )
    crashed(RNNRegressor(**settings), 3, *data, checkpoint=tmp_path / "a")
    shutil.copy(tmp_path / "a", tmp_path / "b")
    assert_equal(*(resumed(RNNRegressor(**settings), *data, checkpoint=tmp_path / n) for n in "ab"))


def test_a_fit_that_has_stopped_stays_stopped(tmp_path):
    settings = TINY | {"tol": 9, "n_iter_no_change": 1}
    expected, epochs = resumed(MLPRegressor(**settings), X, Y, checkpoint=tmp_path / "fit")
    assert epochs == [1, 2, 3]
    assert_equal(
        resumed(MLPRegressor(**settings), X, Y, checkpoint=tmp_path / "fit"), (expected, [])
    )


def test_by_default_it_saves_once_a_minute_and_at_the_end(tmp_path, monkeypatch):
    now, saves = [0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(storage, "write", lambda *_: saves.append(now[0]))
    clock = EpochCallback(lambda _: now.__setitem__(0, now[0] + 25))
    MLPRegressor(**TINY | {"max_iter": 7}).set_callbacks(clock).fit(
        X, Y, checkpoint=tmp_path / "fit"
    )
    assert saves == [75, 150, 175]


def test_the_last_whole_epoch_before_max_time_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    monkeypatch.setattr(batches, "BLOCK_BATCHES", 4)
    options = {"checkpoint": tmp_path / "fit", "checkpoint_seconds": 1e9}
    cut = MLPRegressor(**TINY, max_time=24).fit(X, Y, **options)
    assert cut.t_ % 600 > 0
    assert resumed(MLPRegressor(**TINY), X, Y, **options)[1][0] == cut.n_iter_ > 1


@pytest.mark.parametrize(
    "settings",
    [
        lambda i: {"random_state": np.random.RandomState(i)},
        lambda i: {"scoring": [lambda *_: 0, lambda *_: 1][i]},
    ],
)
def test_generators_and_functions_are_told_apart(tmp_path, settings):
    for _ in range(2):
        MLPRegressor(**TINY | settings(0)).fit(X, Y, checkpoint=tmp_path / "fit")
    with pytest.raises(ValueError, match=next(iter(settings(0)))):
        MLPRegressor(**TINY | settings(1)).fit(X, Y, checkpoint=tmp_path / "fit")


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"alpha": 1}, {}, "alpha=0.0001"),
        ({"random_state": 1}, {}, "random_state=0"),
        ({}, {"X": np.where(X[-1, -1] == X, 0, X)}, "other data"),
        ({}, {"y": Y[::-1]}, "other data"),
        ({}, {"sample_weight": 2}, "other data"),
        ({}, {"X_val": X, "y_val": Y}, "other data"),
    ],
)
def test_another_fits_checkpoint_is_refused_and_kept(tmp_path, options, data, message):
    crashed(MLPRegressor(**TINY), 3, X, Y, checkpoint=(path := tmp_path / "fit"))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        MLPRegressor(**TINY | options).fit(**{"X": X, "y": Y} | data, checkpoint=path)
    assert path.read_bytes() == before
    harmless = {"hidden_layer_sizes": [4], "n_threads": 1, "max_time": 999}
    assert (
        resumed(MLPRegressor(**TINY | harmless), np.asfortranarray(X), Y, checkpoint=path)[1][0]
        == 3
    )


def test_other_files_and_impossible_paths_are_refused_at_once(tmp_path):
    (notes := tmp_path / "notes").write_text("precious")
    with pytest.raises(ValueError, match="not an ann_accel checkpoint"):
        MLPRegressor().fit(X, Y, checkpoint=notes)
    assert notes.read_text() == "precious"
    with pytest.raises(OSError, match="folder"):
        MLPRegressor().fit(X, Y, checkpoint=tmp_path / "absent" / "fit")
    with pytest.raises(ValueError, match="checkpoint needs"):
        MLPRegressor(solver="lbfgs").fit(X, Y, checkpoint=tmp_path / "fit")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    import resource

    crashed(MLPRegressor(**TINY), 3, X, Y, checkpoint=(path := tmp_path / "fit"))
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="checkpoint was not saved"):
            MLPRegressor(**TINY).fit(X, Y, checkpoint=path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


SCRIPT = """
import sys, numpy as np, ann_accel
X = np.sin(np.arange(1800.0) ** 2).reshape(600, 3)
model = ann_accel.MLPRegressor(max_iter=400, n_iter_no_change=400, random_state=0, verbose=True)
model.fit(X, X[:, 0], checkpoint=sys.argv[1], checkpoint_seconds=0)
"""


def test_killed_at_any_moment(tmp_path):
    for lines in (5, 20, 40):
        command = [sys.executable, "-u", "-c", SCRIPT, tmp_path / "fit"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for _ in range(lines):
                assert process.stdout.readline()
            time.sleep(lines * 2e-5)
            process.kill()
    (tmp_path / files.PARTIAL.format("fit", "0123abcd")).touch()
    models = [MLPRegressor(max_iter=400, n_iter_no_change=400, random_state=0) for _ in range(2)]
    actual, epochs = resumed(models[0], X, X[:, 0], checkpoint=tmp_path / "fit")
    assert_equal(actual, resumed(models[1], X, X[:, 0])[0])
    assert (60 < epochs[0] < 400, [file.name for file in tmp_path.iterdir()]) == (True, ["fit"])


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_every_format_version_resumes(tmp_path, version):
    shutil.copy(
        Path(__file__).parents[1] / "io/formats" / f"{version}-checkpoint.safetensors",
        tmp_path / "fit",
    )
    actual, epochs = resumed(MLPRegressor(**TINY), *WHOLE_NUMBERS, checkpoint=tmp_path / "fit")
    assert epochs == [3, 4, 5, 6]
    assert_allclose(actual["loss_curve_"], MLPRegressor(**TINY).fit(*WHOLE_NUMBERS).loss_curve_)


def test_an_ensemble_hashes_its_data_once(tmp_path, monkeypatch):
    hashed, add = [], dataset.add_to_digest
    monkeypatch.setattr(dataset, "add_to_digest", lambda *a: hashed.append(a) or add(*a))
    first = MLPRegressor(**TINY, n_ensemble=3, n_threads=2).fit(X, Y, checkpoint=tmp_path / "fit")
    assert len(hashed) == 1
    again = MLPRegressor(**TINY, n_ensemble=3, n_threads=1).fit(X, Y, checkpoint=tmp_path / "fit")
    assert len(hashed) == 2
    assert_equal(again.predict(X), first.predict(X))

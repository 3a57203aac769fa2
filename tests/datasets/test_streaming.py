"""Data on disk: memory maps, HDF5, Zarr and Arrow datasets."""

import os
import pickle
import tempfile
import threading

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from ann_accel import MLPClassifier, MLPRegressor, Perceptron, RNNClassifier
from ann_accel.backends import select
from ann_accel.data import memory
from ann_accel.data.sources import ArraySource
from ann_accel.datasets.columns import Columns
from ann_accel.datasets.encoders import RegressionEncoder
from ann_accel.datasets.reader import Reader
from ann_accel.datasets.streaming import StreamingDataset
from ann_accel.training.stepping import Stepper

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

N, NAMES = 3001, list("abcdef")
X = np.random.default_rng(0).normal(size=(N, 6))
Y = X @ np.arange(6.0)
LABELS = np.array(["low", "mid", "top"], object)[np.digitize(Y, [-3, 3])]
SMALL = {"hidden_layer_sizes": 4, "batch_size": 16, "max_iter": 2, "random_state": 0}
TIGHT = SMALL | {"max_memory": 1 << 16}


def mapped(folder, array, name="X"):
    np.save(path := folder / f"{name}.npy", array)
    return np.load(path, mmap_mode="r")


def table(X, **columns):
    return pa.table(dict(zip(NAMES, X.T, strict=True)) | columns)


def parts(folder, whole, write=pq.write_table, kind="parquet"):
    (folder := folder / kind).mkdir()
    for i in range(3):
        write(whole[i * 1100 : (i + 1) * 1100], folder / f"part-{i}.{kind}")
    return ds.dataset(folder, format=kind)


@pytest.fixture(params=["npy", "columns", "hdf5", "chunked hdf5", "zarr", "parquet", "csv"])
def stored(request, tmp_path):
    """Puts X and y on disk, and returns them as `fit` takes them."""
    kind, files = request.param, []

    def store(X, y):
        if kind == "npy":
            return mapped(tmp_path, X), y
        if kind == "columns":
            return mapped(tmp_path, np.asfortranarray(np.c_[X, X]))[:, :6], list(y)
        if "hdf5" in kind:
            files.append(file := h5py.File(tmp_path / "data.h5", "w"))
            chunks = {"chunks": (2, 6), "compression": "gzip"} if "chunked" in kind else {}
            return file.create_dataset("X", data=X, **chunks), file.create_dataset("y", data=y)
        if kind == "zarr":
            arrays = {"X": X, "y": y.astype("T") if y.dtype == object else y}
            chunks = {"X": (500, 3), "y": (700,)}
            return [
                zarr.create_array(tmp_path / k, data=a, chunks=chunks[k]) for k, a in arrays.items()
            ]
        write = pq.write_table if kind == "parquet" else pyarrow.csv.write_csv
        return parts(tmp_path, table(X, label=y), write, kind), "label"

    store.like = (
        (lambda X: pd.DataFrame(X, columns=NAMES)) if kind in ("parquet", "csv") else np.asarray
    )
    yield store
    for file in files:
        file.close()


def test_unshuffled_it_is_the_fit_in_memory(stored, distance, loads):
    data, options = stored(X, LABELS), {"shuffle": False, "class_weight": "balanced"}
    ours = MLPClassifier(**TIGHT, **options).fit(*data)
    assert max(load.job.data[0].nbytes for load in loads) < TIGHT["max_memory"] / 4
    theirs = MLPClassifier(**SMALL, **options).fit(stored.like(X), LABELS)
    assert distance(ours, theirs) < 1e-12
    assert_allclose(ours.loss_curve_, theirs.loss_curve_)
    assert_array_equal(ours.predict(data[0]), theirs.predict(stored.like(X)))
    assert_allclose(ours.predict_proba(data[0]), theirs.predict_proba(stored.like(X)))
    assert_allclose(ours.score(*data, Y > 9), theirs.score(stored.like(X), LABELS, Y > 9))


def test_what_fits_the_budget_is_the_fit_in_memory(stored, distance):
    ours = MLPRegressor(**SMALL).fit(*stored(X, Y))
    assert distance(ours, MLPRegressor(**SMALL).fit(X, Y)) == 0


@pytest.mark.parametrize("missing", ["mean", "drop"])
@pytest.mark.filterwarnings("ignore:missing=")
def test_gaps_scale_and_weights(tmp_path, execution, distance, missing):
    gappy, weight = np.where(X > 2, np.nan, X * 9 + 5), np.arange(N) // 300 % 3
    gappy[:200, 0] = np.nan
    options = {"shuffle": False, "missing": missing, "standardize": True, **execution}
    data = parts(tmp_path, table(gappy, y=Y, z=Y * Y, w=weight))
    ours = MLPRegressor(**TIGHT, **options).fit(data, ["y", "z"], "w")
    frame, y = pd.DataFrame(gappy, columns=NAMES), np.c_[Y, Y * Y]
    theirs = MLPRegressor(**SMALL, **options).fit(frame, y, weight)
    assert_allclose(ours.fill_values_, theirs.fill_values_, atol=4 * (missing == "drop"))
    assert_allclose(ours.input_scale_, theirs.input_scale_)
    assert distance(ours, theirs) < 1e-10
    assert_allclose(ours.score(data, ["y", "z"], "w"), ours.score(frame, y, weight))


@pytest.fixture
def batches(monkeypatch):
    """Lists the first feature of the rows in each batch, epoch by epoch."""
    epochs, load, train = [], Stepper.load, Stepper.train

    def record(stepper, rows, earlier):
        epochs.extend([[]] * (earlier == 0))
        epochs[-1] += np.array_split(stepper.seen.X[rows, 0], range(16, len(rows), 16))
        return train(stepper, rows, earlier)

    monkeypatch.setattr(Stepper, "load", lambda s, e: (load(s, e), setattr(s, "seen", e)))
    monkeypatch.setattr(Stepper, "train", record)
    return epochs


@pytest.mark.parametrize("early_stopping", [False, True])
def test_each_epoch_takes_each_training_row_once_in_whole_batches(stored, batches, early_stopping):
    held = []
    scoring = lambda model, X, y: held.append(X[:, 0]) or 0  # noqa: E731
    options = {"early_stopping": early_stopping, "scoring": scoring, "standardize": True}
    model = MLPRegressor(**TIGHT, **options).fit(*stored(np.c_[np.arange(N), X[:, 1:]], Y))
    first, second = map(np.concatenate, batches)
    assert {len(batch) for epoch in batches for batch in epoch[:-1]} == {16}
    assert_array_equal(np.sort(np.concatenate([first, *held[:1]])), np.arange(N))
    assert_array_equal(np.sort(first), np.sort(second))
    assert np.mean(first == second) < 0.1
    assert_allclose([model.input_mean_[0], model.t_], [first.mean(), 2 * len(first)])


def test_a_sorted_file_trains_as_well_as_a_shuffled_one(tmp_path):
    random = np.random.default_rng(0)
    y = np.arange(40_000) // 4000
    X = (random.normal(size=(10, 6))[y] + random.normal(size=(len(y), 6))).astype(np.float32)
    options = {
        "hidden_layer_sizes": 32,
        "max_iter": 3,
        "batch_size": 64,
        "learning_rate_init": 0.004,
    }
    expected = MLPClassifier(random_state=0, **options).fit(X, y).score(X, y)
    for data in ((mapped(tmp_path, X), y), (ds.dataset(table(X, y=y)), "y")):
        model = MLPClassifier(random_state=0, max_memory=X.nbytes // 20, **options).fit(*data)
        assert model.score(*data) > expected - 0.01


def test_streams_repeat_and_carry_on(tmp_path, execution, distance):
    data = (mapped(tmp_path, X), LABELS)
    whole, pieces = (MLPClassifier(**TIGHT, dropout=0.1, **execution) for _ in range(2))
    for _ in range(2):
        pieces = pickle.loads(
            pickle.dumps(pieces.partial_fit(*data, classes=["low", "mid", "top"]))
        )
    assert distance(pieces, whole.fit(*data)) == 0
    assert not any("reader" in thread.name for thread in threading.enumerate())


def test_what_cannot_stream_is_mapped(stored, distance):
    data, frame = stored(X, LABELS), stored.like(X)
    for options in ({"solver": "lbfgs"}, {"batch_size": N}):
        ours = MLPClassifier(**TIGHT | options).fit(*data)
        assert distance(ours, MLPClassifier(**SMALL | options).fit(frame, LABELS)) < 1e-12
    ours, theirs = Perceptron(max_memory=1 << 16).fit(*data), Perceptron().fit(frame, LABELS)
    assert_allclose(ours.decision_function(data[0]), theirs.decision_function(frame), atol=1e-9)
    assert_allclose(ours.score(*data), theirs.score(frame, LABELS))


def test_sequences_on_disk(tmp_path):
    x, y = X[1:].reshape(-1, 3, 6), (Y[1:] > 0).reshape(-1, 3)
    on_disk = zarr.create_array(tmp_path / "x", data=x)
    ours = RNNClassifier(**TIGHT, target_per="step").fit(on_disk, y)
    theirs = RNNClassifier(**SMALL, target_per="step").fit(x, y)
    assert_allclose(ours.predict_proba(on_disk), theirs.predict_proba(x))
    assert_allclose(ours.score(on_disk, y), theirs.score(x, y))


def test_a_dataset_is_read_by_name_with_its_partitions_and_filter(tmp_path):
    whole = table(X, y=LABELS, year=np.arange(N) // 1100)
    pq.write_to_dataset(whole, tmp_path, partition_cols=["year"])
    data = ds.dataset(tmp_path, partitioning="hive")
    model = MLPClassifier(**TIGHT).fit(
        data, "y", X_val=data.filter(ds.field("year") == 2), y_val="y"
    )
    assert model.feature_names_in_.tolist() == [*NAMES, "year"]
    reordered = ds.dataset(whole.select(whole.column_names[::-1])[2200:])
    assert_allclose(model.score(reordered, "y"), model.validation_scores_[-1])
    with pytest.raises(ValueError, match="no column 'a'"):
        model.predict(ds.dataset(whole.drop_columns("a")))
    with pytest.raises(ValueError, match="no column 'label'"):
        model.fit(data, "label")
    with pytest.raises(ValueError, match="column 'y' holds string"):
        model.fit(data, "a")


def test_a_nan_deep_in_the_data_is_located(stored):
    spoiled = X.copy()
    spoiled[2900, 4] = np.nan
    data, model = stored(spoiled, Y), MLPRegressor(**TIGHT).fit(stored.like(X), Y)
    place = r"column ('e', row 2900 \(row 700 of .*part-2|4, row 2900\.)"
    before = pickle.dumps(model)
    for call in (model.fit, model.score, MLPRegressor().fit, lambda X, y: model.predict(X)):
        with pytest.raises(ValueError, match=place):
            call(*data)
    assert pickle.dumps(model) == before


def test_bad_labels_and_weights_are_located(tmp_path):
    deep = np.arange(N) == 2900
    data = parts(tmp_path, table(X, y=np.where(deep, None, LABELS)))
    with pytest.raises(ValueError, match=r"missing label, in row 2900 \(row 700 of .*part-2"):
        MLPClassifier(**TIGHT).fit(data, "y")
    data = parts(tmp_path, table(X, y=np.where(deep, None, LABELS)), pyarrow.csv.write_csv, "csv")
    with pytest.raises(ValueError, match="missing label, in row 2900"):
        MLPClassifier(**TIGHT).fit(data, "y")
    with pytest.raises(ValueError, match="negative, but row 2900"):
        MLPRegressor(**TIGHT).fit(mapped(tmp_path, X), Y, 1 - 2 * deep)
    with pytest.raises(ValueError, match=r"\[3001, 3000\]"):
        MLPRegressor(**TIGHT).fit(mapped(tmp_path, X), Y[1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop_columns("c"), "no column 'c'"),
        (lambda t: t.set_column(2, "c", t["c"].cast("string")), "string in column 'c'"),
        (lambda t: t.append_column("g", t["a"]), r"columns \['g'\]"),
        (lambda t: t.set_column(2, "c", t["c"].cast("bool")), "bool in column 'c'"),
        (lambda t: t.set_column(6, "y", t["a"]), "truncated"),
    ],
)
def test_a_changed_schema_is_located(tmp_path, change, message):
    data = parts(tmp_path, whole := table(X, y=np.arange(N) % 2))
    pq.write_table(change(whole[2200:]), data.files[2])
    with pytest.raises(ValueError, match=f"part-2.parquet.*{message}"):
        MLPClassifier(**TIGHT, missing="mean").fit(ds.dataset(data.files), "y")


def test_truncated_files_are_located(tmp_path):
    data, array = parts(tmp_path, table(X, y=Y)), mapped(tmp_path, X)
    chunked = zarr.create_array(tmp_path / "z", data=X, chunks=(100, 6))
    os.truncate(data.files[1], 5000)
    os.truncate(array.filename, array.offset + 48 * 2000)
    os.truncate(tmp_path / "z/c/20/0", 100)
    for given, y, place in [
        (data, "y", "part-1.parquet"),
        (array, Y, "X.npy.*row 2000"),
        (chunked, Y, "rows 2000 to"),
    ]:
        with pytest.raises(ValueError, match=place):
            MLPRegressor(**TIGHT).fit(given, y)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_temporary_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "wb", 0))  # noqa: SIM115
    with pytest.raises(OSError, match=r"No space.*TMPDIR"):
        MLPRegressor(**TIGHT).fit(mapped(tmp_path, X), Y)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")],
)
def test_the_default_budget_respects_a_container(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"{line}\n")
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("400000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "usable", memory.usable.__wrapped__)
    assert memory.budget(None) == 100_000_000


@pytest.mark.parametrize("jit", [False, True])
def test_an_array_that_does_not_fit_the_gpu_is_streamed(card, monkeypatch, distance, jit):
    monkeypatch.setattr(memory, "SMALL_BYTES", 0)
    card.capacity, options = X.nbytes, SMALL | {"shuffle": False, "max_iter": 1}
    ours = MLPRegressor(**options, backend="cuda:1", jit=jit).fit(X, Y)
    theirs = MLPRegressor(**options).fit(X, Y)
    assert (distance(ours, theirs) < 1e-12, card.cards_used) == (True, {1})
    assert max(card.uploads) < X.nbytes
    assert_allclose(ours.predict(X), theirs.predict(X))


def test_the_label_may_be_the_partition(tmp_path):
    pq.write_to_dataset(table(X, y=LABELS), tmp_path, partition_cols=["y"])
    data = ds.dataset(tmp_path, partitioning="hive")
    assert MLPClassifier(**TIGHT, learning_rate_init=0.02).fit(data, "y").score(data, "y") > 0.9


def test_a_chunked_source_without_random_access_is_copied_and_streamed():
    X = np.random.default_rng(0).normal(size=(20_000, 2))

    class Sequential(ArraySource):
        def chunks(self, budget, inputs=True):
            return ArraySource(X, X[:, 0], None).chunks(budget, inputs)

    source = Sequential(X, X[:, 0], None)
    source.array, source.storage_chunk_rows = None, 4
    reader = Reader(select("cpu"), Columns("the model", is_new=True))
    dataset = StreamingDataset(source, 200_000, reader, RegressionEncoder(), hashed=False)
    chunks = dataset.sampler(None, np.random.RandomState(0)).training_chunks()
    assert np.array_equal(np.concatenate([examples.X.copy() for examples, _ in chunks]), X)

"""Arrow readers and scanners, and polars' lazy frames."""

import errno
import tempfile
import threading

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ann_accel import MLPClassifier, MLPRegressor, Perceptron
from ann_accel.data import memory

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

N = 3001
X = np.random.default_rng(0).normal(size=(N, 6))
LABELS = np.array(["low", "mid", "top"])[np.digitize(X[:, 0], [-0.5, 0.5])]
FEATURES = pa.table(dict(zip("abcdef", X.T, strict=True)))
TABLE = FEATURES.append_column("label", pa.array(LABELS).dictionary_encode())
TIGHT = {"hidden_layer_sizes": 4, "batch_size": 16, "max_iter": 2, "random_state": 0}
TIGHT |= {"max_memory": 1 << 16}
STREAMS = {
    "reader": lambda table: table.to_reader(max_chunksize=700),
    "scanner": lambda table: ds.dataset(table).scanner(batch_size=500),
    "scanner of a reader": lambda table: ds.Scanner.from_batches(table.to_reader()),
    "lazy": lambda table: pl.from_arrow(table).lazy(),
}


@pytest.fixture(params=STREAMS)
def stream(request):
    return STREAMS[request.param]


def generated(count, watch=lambda: None):
    """Return a reader whose batches are made on demand, in Arrow's own memory."""

    def batches():
        for _ in range(count):
            watch()
            yield from TABLE.take(np.arange(1000)).to_batches()

    return pa.RecordBatchReader.from_batches(TABLE.schema, batches())


@pytest.mark.parametrize("options", [{}, {"solver": "lbfgs"}, {"n_ensemble": 2}], ids=str)
def test_a_stream_gives_the_model_of_a_dataset(stream, options):
    model = MLPClassifier(**TIGHT, **options).fit(stream(TABLE), "label")
    expected = MLPClassifier(**TIGHT, **options).fit(ds.dataset(TABLE), "label")
    assert_allclose(model.predict_proba(stream(TABLE)), expected.predict_proba(FEATURES))
    assert_array_equal(model.predict(stream(TABLE)), expected.predict(FEATURES))
    assert_allclose(model.score(stream(TABLE), "label"), expected.score(FEATURES, LABELS))
    assert_allclose(model.score(stream(FEATURES), LABELS), expected.score(FEATURES, LABELS))


def test_training_holds_only_a_window_of_a_stream(stream, loads):
    MLPClassifier(**TIGHT).fit(stream(TABLE), "label")
    assert max(load.job.data[0].nbytes for load in loads) < TIGHT["max_memory"] / 4


@pytest.mark.parametrize("method", ["fit", "partial_fit", "score", "predict"])
@pytest.mark.parametrize("model", [MLPClassifier(**TIGHT), Perceptron(max_iter=1)], ids=repr)
def test_a_reader_is_read_on_the_calling_thread_and_not_accumulated(model, method):
    model.set_params(max_memory=1 << 18).fit(TABLE, "label")
    held, threads = [], set()

    def watch():
        held.append(pa.total_allocated_bytes())
        threads.add(threading.current_thread())

    getattr(model, method)(generated(20, watch), *["label"] * (method != "predict"))
    assert (len(held), threads) == (20, {threading.current_thread()})
    assert max(held) - held[0] < model.max_memory


def test_prediction_writes_no_file(stream, monkeypatch):
    model = MLPClassifier(**TIGHT).fit(TABLE, "label")
    monkeypatch.delattr(tempfile, "TemporaryFile")
    assert_array_equal(model.predict(stream(TABLE)), model.predict(FEATURES))


def test_a_lazy_query_with_a_random_order_runs_once():
    query = pl.from_arrow(TABLE).lazy().sort(pl.int_range(pl.len()).shuffle())
    model = MLPClassifier(**TIGHT, learning_rate_init=0.03).fit(query, "label")
    assert model.score(query, "label") > 0.9


def test_a_refused_reader_is_left_unread_and_a_used_one_is_explained():
    reader = TABLE.to_reader()
    with pytest.raises(ValueError, match=r"column 'label' holds dictionary.*TabularClassifier"):
        MLPRegressor(**TIGHT).fit(reader, "a")
    model = MLPClassifier(**TIGHT).fit(reader, "label")
    assert model.t_ == 2 * N
    for call in (model.fit, model.score, lambda X, _: model.predict(X)):
        with pytest.raises(ValueError, match="can be read only once"):
            call(reader, "label")


@pytest.mark.parametrize("length", [N - 900, N + 1])
def test_targets_of_another_length_are_refused(stream, length):
    model = MLPClassifier(**TIGHT).fit(FEATURES, LABELS)
    for call in (model.fit, model.score):
        with pytest.raises(ValueError, match=rf"\[{N}, {length}\]"):
            call(stream(FEATURES), np.resize(LABELS, length))


def test_a_gap_deep_in_a_stream_is_located(stream):
    spoiled = TABLE.set_column(4, "e", pa.array(X[:, 4], mask=np.arange(N) == 2900))
    model = MLPClassifier(**TIGHT).fit(TABLE, "label")
    for call in (model.fit, model.score):
        with pytest.raises(ValueError, match="column 'e', row 2900"):
            call(stream(spoiled), "label")


def test_a_reader_that_fails_leaves_the_model_as_it_was():
    def fail():
        raise ConnectionResetError("The database went away.")

    model = MLPClassifier(**TIGHT).fit(TABLE, "label")
    weights = model.coefs_
    with pytest.raises(OSError, match="went away") as caught:
        model.fit(generated(1, fail), "label")
    assert "TMPDIR" not in str(caught.value)
    assert model.coefs_ is weights


def test_a_full_disk_is_named(monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(OSError, match=r"No space.*TMPDIR"):
        MLPClassifier(**TIGHT).fit(TABLE.to_reader(), "label")


def test_a_source_that_reads_far_ahead_is_reported(monkeypatch):
    monkeypatch.setattr(memory, "SMALL_BYTES", 0)
    ahead = []
    reader = generated(3, lambda: ahead.append(pa.allocate_buffer(TIGHT["max_memory"])))
    with pytest.warns(UserWarning, match="more than max_memory.*Pass the dataset") as caught:
        MLPClassifier(**TIGHT).fit(reader, "label")
    assert sum("max_memory" in str(warning.message) for warning in caught) == 1

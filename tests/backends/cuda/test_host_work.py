"""What the host does during a fit on a GPU: its waits, its copies and its shuffles."""

import threading

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.base import clone

from ann_accel import (
    EpochCallback,
    MLPClassifier,
    MLPRegressor,
    Perceptron,
    RNNClassifier,
    TabularRegressor,
)
from ann_accel.backends.cpu import shuffle as fast
from ann_accel.datasets import sampler
from ann_accel.training import batches, pacing, per_sample, step_sizes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(400, 150))
y = (X[:, 0] > 0).astype(int)
COMMON = {"backend": "cuda", "random_state": 0, "n_iter_no_change": 100}
NETWORK = COMMON | {"hidden_layer_sizes": 24, "batch_size": 20}
FIRST_LAYER_BYTES = 150 * 24 * 8
# Each kind of model, with its X and the bytes of its first weights.
KINDS = {
    "multilayer": (MLPClassifier(**NETWORK), X, FIRST_LAYER_BYTES),
    "regressor": (MLPRegressor(**NETWORK), X, FIRST_LAYER_BYTES),
    "ensemble": (MLPClassifier(**NETWORK, n_ensemble=3), X, FIRST_LAYER_BYTES),
    "eager": (MLPClassifier(**NETWORK, jit=False), X, FIRST_LAYER_BYTES),
    "recurrent": (RNNClassifier(**NETWORK), X.reshape(400, 2, 75), FIRST_LAYER_BYTES // 2),
    "perceptron": (Perceptron(**COMMON), X, 150 * 8),
}


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    """Cuts these short epochs into several blocks, as a long one would be."""
    monkeypatch.setattr(batches, "BLOCK_ROWS", 100)
    monkeypatch.setattr(per_sample, "BLOCK_ROWS", 100)


def record(card, model, data, **settings):
    """Return the counts, uploads and downloads of a fit whose programs have had their first use."""
    model = clone(model).set_params(**settings)
    model.fit(data, y)
    card.clear()
    model.fit(data, y)
    return card.counts(), list(card.uploads), list(card.downloads)


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_takes_one_wait_and_moves_neither_weights_nor_x(card, kind, early_stopping):
    model, data, weight_bytes = KINDS[kind]
    short, long = (
        record(card, model, data, max_iter=epochs, early_stopping=early_stopping)
        for epochs in (2, 5)
    )
    scores_apart = kind == "perceptron" and early_stopping
    assert long[0]["waits"] - short[0]["waits"] == 3 * (1 + scores_apart)
    assert long[1].count(X.nbytes) == 1
    assert sum(size > X.nbytes // 15 for size in long[1] if size != FIRST_LAYER_BYTES) == 1
    for before, after in zip(short[1:], long[1:], strict=True):
        assert after.count(weight_bytes) == before.count(weight_bytes) > 0
    assert sum(long[2]) - sum(short[2]) < 3 * weight_bytes


def test_a_tables_networks_share_their_waits_and_their_rows(card):
    model = TabularRegressor(backend="cuda", hidden_layer_sizes=4, n_ensemble=4, random_state=0)
    table = X[:, :3]
    short, long = (record(card, model, table, max_iter=epochs) for epochs in (2, 3))
    assert long[0]["waits"] - short[0]["waits"] == 1
    assert long[1].count(table.size * 4) == 1


@pytest.mark.parametrize("jit", [False, True])
def test_a_sparse_epoch_takes_one_wait_too(card, jit):
    sparse = scipy.sparse.csr_array(np.where(X > 2, X, 0))
    model = MLPClassifier(**NETWORK, jit=jit)
    short, long = (record(card, model, sparse, max_iter=epochs) for epochs in (1, 2))
    assert long[0]["waits"] - short[0]["waits"] == 1
    assert long[1].count(sparse.data.nbytes) == 1


def test_a_callback_gets_the_weights_that_it_asks_for(card):
    seen = []
    model = MLPClassifier(**NETWORK, max_iter=3)
    model.set_callbacks(EpochCallback(lambda now: seen.append(now.coefs_[0]))).fit(X, y)
    assert (seen[-1] == model.coefs_[0]).all()
    assert (seen[0] != seen[-1]).any()


def test_a_stream_leaves_the_weights_on_the_gpu(card, tmp_path):
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = MLPClassifier(**NETWORK, max_iter=2, max_memory=X.nbytes // 2)
    _, uploads, downloads = record(card, model, mapped)
    assert X.nbytes not in uploads
    assert (uploads.count(FIRST_LAYER_BYTES), downloads.count(FIRST_LAYER_BYTES)) == (1, 3)
    on_host = clone(model).set_params(backend="cpu").fit(mapped, y)
    assert_allclose(model.fit(mapped, y).coefs_[0], on_host.coefs_[0], atol=1e-10)


def test_early_stopping_needs_room_for_x_only_once(card):
    data, labels = np.tile(X, (10, 1)), np.tile(y, 10)
    model = MLPClassifier(**NETWORK, max_iter=1, early_stopping=True)
    card.capacity = card.bytes_allocated + int(data.nbytes / 0.6)
    assert model.fit(data, labels).score(X, y) > 0.6


@pytest.mark.parametrize("kind", ["multilayer", "recurrent", "perceptron"])
@pytest.mark.parametrize("is_long", [False, True])
def test_the_next_order_is_drawn_by_the_fast_shuffle_before_the_wait(
    card, monkeypatch, kind, is_long
):
    model, data, _ = KINDS[kind]
    record(card, model, data, max_iter=1)
    draws, shuffle = [], fast.shuffle

    def spy(*arguments):
        draws.append((card.counts()["waits"], threading.current_thread()))
        shuffle(*arguments)

    monkeypatch.setattr(fast, "shuffle", spy)
    monkeypatch.setattr(sampler, "THREADED_ROWS", 0 if is_long else len(X) + 1)
    card.clear()
    clone(model).set_params(max_iter=4).fit(data, y)
    waits, threads = zip(*draws, strict=True)
    assert waits == (0, 0, 1, 2)  # Only the first epoch's order has no work to hide behind.
    assert {thread is threading.main_thread() for thread in threads[1:]} == {not is_long}


@pytest.mark.parametrize(("lead", "polls"), [(pacing.LEAD_SECONDS, False), (0.0, True)])
def test_the_host_is_held_back_only_when_it_is_far_ahead(card, monkeypatch, lead, polls):
    sleeps = []
    monkeypatch.setattr(step_sizes, "LEAD_SECONDS", lead)
    monkeypatch.setattr(pacing.time, "sleep", sleeps.append)
    MLPClassifier(**NETWORK, max_iter=1).fit(X, y)
    assert bool(sleeps) == polls


def test_members_work_on_the_callers_stream(gpu):
    model = MLPClassifier(**NETWORK, max_iter=1, n_ensemble=2)
    whole = np.round(X).astype(np.int32)
    expected = clone(model).fit(whole, y).estimators_[1].coefs_[0]
    ready, pending = gpu.asarray(whole), gpu.zeros(X.shape, np.int32)
    gpu.cuda.Device().synchronize()
    with gpu.cuda.Stream(non_blocking=True):
        pending += ready
        assert (model.fit(pending, y).estimators_[1].coefs_[0] == expected).all()


def test_members_that_stop_in_different_epochs_stay_on_their_gpu(card):
    settings = {"backend": "cuda:1", "n_iter_no_change": 1, "early_stopping": True}
    model = MLPClassifier(**NETWORK | settings, n_ensemble=4).fit(X, y)
    on_host = clone(model).set_params(backend="cpu").fit(X, y)
    assert len({member.n_iter_ for member in model.estimators_}) > 1
    assert card.cards_used == {1}
    for ours, theirs in zip(model.estimators_, on_host.estimators_, strict=True):
        assert_allclose(ours.coefs_[0], theirs.coefs_[0], atol=1e-10)


def test_a_streams_windows_share_their_graphs(card, all_large, tmp_path):
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = MLPClassifier(**NETWORK, max_memory=X.nbytes // 2, shuffle=False)
    short, long = (record(card, model, mapped, max_iter=epochs)[0] for epochs in (2, 4))
    assert short["routines"] == long["routines"] > 0

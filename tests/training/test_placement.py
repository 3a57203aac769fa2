"""Where backend="auto" runs a job."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from ann_accel import (
    MLPClassifier,
    MLPRegressor,
    Network,
    Perceptron,
    RNNRegressor,
    TabularRegressor,
    backends,
)
from ann_accel.training import cost_model

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(60, 4))
y = X[:, 0] - X[:, 1]
SMALL = {"hidden_layer_sizes": 8, "max_iter": 3, "random_state": 0, "backend": "auto"}
CALLS = {
    "multilayer": lambda: MLPRegressor(**SMALL).fit(X, y).predict(X),
    "ensemble": lambda: MLPRegressor(**SMALL, n_ensemble=2).fit(X, y).predict(X),
    "L-BFGS": lambda: MLPRegressor(**SMALL, solver="lbfgs").fit(X, y).predict(X),
    "recurrent": lambda: RNNRegressor(**SMALL).fit(X[:, None], y).predict(X[:, None]),
    "table": lambda: TabularRegressor(**SMALL, n_ensemble=2).fit(X, y).predict(X),
    "textbook": lambda: (
        Network([4, 3, 1], backend="auto", random_state=0).fit(X, y > 0, max_iter=3).forward(X)
    ),
}


class StayedOnCpu(Exception):
    pass


def stay(*arguments):
    raise StayedOnCpu


class LookedForGpu(Exception):
    pass


@pytest.fixture
def no_looking(monkeypatch):
    def look(number):
        raise LookedForGpu

    monkeypatch.setattr(backends, "_why_no_cuda", look)


@pytest.fixture
def free_gpu(monkeypatch):
    """Makes a GPU cost nothing, so that every job gains from it."""
    for name in ("START", "CALL", "BYTE", "STEP", "TIME_STEP", "MULTIPLY_ADD"):
        monkeypatch.setattr(cost_model, f"GPU_{name}", 1e-20)


@pytest.mark.parametrize("call", CALLS)
def test_a_short_job_never_looks_for_a_gpu(no_looking, call):
    assert np.isfinite(CALLS[call]()).all()


def test_the_perceptron_trains_on_the_cpu(no_looking, free_gpu):
    assert Perceptron(backend="auto").fit(X, y > 0).n_iter_ > 1


@pytest.mark.parametrize(
    ("rows", "settings", "goes"),
    [
        (60_000, {}, True),
        (60_000, {"max_iter": 1}, False),
        (60_000, {"max_iter": 1, "n_ensemble": 64}, True),
        (2_000, {}, False),
        (2_000, {"hidden_layer_sizes": (1024, 1024)}, True),
        (60_000, {"hidden_layer_sizes": 1, "batch_size": 8}, False),  # A card's step is slower.
    ],
)
def test_a_long_fit_goes_to_the_gpu(no_looking, monkeypatch, rows, settings, goes):
    monkeypatch.setattr("ann_accel.training.fit._prepare_state", stay)
    data = np.broadcast_to(np.float32(1), (rows, 784)), np.zeros(rows)
    try:
        MLPRegressor(backend="auto", max_memory=1 << 20, **settings).fit(*data)
    except LookedForGpu:
        assert goes
    except StayedOnCpu:
        assert not goes


@pytest.mark.parametrize("call", CALLS)
def test_a_job_that_moves_gives_the_same_answers(card, request, call):
    on_cpu = CALLS[call]()
    assert not card.cards_used
    request.getfixturevalue("free_gpu")
    assert_allclose(CALLS[call](), on_cpu, atol=1e-4)
    assert card.counts()["graphs"] >= 3


def test_data_on_a_gpu_is_used_there(card, gpu):
    model = MLPRegressor(**SMALL).fit(gpu.asarray(X), y)
    assert card.counts()["graphs"] >= 3
    assert isinstance(model.predict(gpu.asarray(X)), gpu.ndarray)


def test_a_fit_that_moves_streams_what_the_gpu_cannot_hold(card, free_gpu, monkeypatch):
    monkeypatch.setattr("ann_accel.data.memory.SMALL_BYTES", 0)
    data = np.tile(X, (200, 10)), np.tile(y, 200)
    card.capacity = card.bytes_allocated + data[0].nbytes // 2
    model = MLPRegressor(**SMALL | {"max_iter": 1, "shuffle": False}).fit(*data)
    assert card.counts()["graphs"] > 1
    expected = clone(model).set_params(backend="cpu").fit(*data)
    assert_allclose(model.coefs_[0], expected.coefs_[0], atol=1e-10)
    assert_allclose(model.predict(data[0]), expected.predict(data[0]), atol=1e-8)


def test_a_fit_that_cannot_stream_to_a_full_gpu_stays_on_the_cpu(card, free_gpu):
    data = np.tile(X, (200, 10)), np.tile(y, 200)
    card.capacity = card.bytes_allocated + data[0].nbytes // 2
    assert MLPRegressor(**SMALL, solver="lbfgs").fit(*data).n_iter_ == 3
    assert card.counts()["graphs"] == 0


@pytest.mark.parametrize("call", ["table", "textbook"])
def test_other_fits_stay_on_the_cpu_when_the_gpu_is_full(card, free_gpu, call):
    card.capacity = card.bytes_allocated
    assert np.isfinite(CALLS[call]()).all()
    assert card.counts()["graphs"] == 0


def test_auto_backend_gives_the_cpus_model(toy, distance):
    auto, cpu = (
        MLPClassifier((4,), max_iter=5, random_state=0, backend=name).fit(toy.X, toy.labels)
        for name in ("auto", "cpu")
    )
    assert distance(auto, cpu) < 1e-10

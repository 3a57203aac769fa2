"""The estimators on a GPU, real or simulated: where the data goes, and what comes back."""

import gc
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from ann_accel import MLPClassifier, MLPRegressor, Network, check_gradients
from ann_accel.backends.cuda import launches

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.parametrize("jit", [False, True]),
]
X = np.random.default_rng(0).normal(size=(150, 4))
y = X[:, :3].argmax(axis=1)


def classifier(jit, backend="cuda", **settings):
    defaults = {"max_iter": 3, "batch_size": 4, "random_state": 0}
    return MLPClassifier(8, backend=backend, jit=jit, **defaults | settings)


class Foreign:
    """An array of another GPU library, which offers only the exchange protocols."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape
        self.__cuda_array_interface__ = array.__cuda_array_interface__

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __len__(self):
        return self.shape[0]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("settings", [{}, {"solver": "lbfgs"}, {"early_stopping": True}])
def test_the_same_model_as_on_the_cpu(gpu, jit, form, settings):
    on_host, on_gpu = classifier(False, "cpu", **settings), classifier(jit, **settings)
    for model in (on_host, on_gpu):
        model.fit(form(X), y, sample_weight=y + 1).set_params(warm_start=True).fit(form(X), y)
    assert type(on_gpu.coefs_[0]) is np.ndarray
    assert_allclose(on_gpu.predict_proba(form(X)), on_host.predict_proba(X), rtol=1e-10)


def test_a_seed_gives_the_same_bits_twice(gpu, jit):
    assert_array_equal(*(classifier(jit).fit(X, y).coefs_[0] for _ in range(2)))


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign])
def test_device_arrays_come_in_and_cupys_stay(gpu, jit, wrap):
    on_gpu, expected = wrap(gpu.asarray(X)), classifier(jit).fit(X, y)
    model = classifier(jit).fit(on_gpu, wrap(gpu.asarray(y)), wrap(gpu.ones(len(y))))
    for method in ("predict", "predict_proba"):
        result = getattr(model, method)(on_gpu)
        assert isinstance(result, np.ndarray if wrap is Foreign else gpu.ndarray)
        result = result if wrap is Foreign else result.get()
        assert_allclose(result, getattr(expected, method)(X), rtol=1e-10)
    assert model.score(on_gpu, gpu.asarray(y)) == expected.score(X, y)


def test_device_features_never_cross_to_the_host(card, gpu, jit):
    on_gpu = gpu.asarray(X)
    card.clear()
    model = MLPRegressor(hidden_layer_sizes=2, max_iter=2, backend="cuda", jit=jit).fit(on_gpu, y)
    assert model.score(on_gpu, y) == pytest.approx(model.score(X[:], y))
    assert max(card.downloads) < X.nbytes
    assert card.uploads.count(X.nbytes) == 1  # for the second score


def test_what_a_gpu_cannot_hold_or_was_not_asked_to_comes_to_the_host(gpu, jit):
    names = np.array(["a", "b", "c"])[y]
    for model in (classifier(jit), classifier(False, "cpu")):
        assert_array_equal(
            model.fit(gpu.asarray(X), names).predict(gpu.asarray(X)), model.predict(X)
        )
    with pytest.raises(ValueError, match="X contains NaN"):
        classifier(jit).fit(gpu.asarray(np.where(X > 2, np.nan, X)), y)


def test_a_numbered_gpu_does_all_the_work(card, gpu, jit):
    on_first = gpu.asarray(X)
    model = classifier(jit, "cuda:1").fit(on_first, y)
    assert model.predict(on_first).device.id == 1
    card.clear()
    model.fit(X, y).predict(X)
    assert (card.cards_used, card.current) == ({1}, 0)


def test_running_out_of_memory_keeps_the_model_and_frees_the_gpu(card, jit):
    model = classifier(jit).fit(X, y).set_params(hidden_layer_sizes=4000, batch_size=150)
    gc.collect()
    before, in_use = pickle.dumps(model), card.bytes_in_use
    card.capacity = 1 << 20
    with pytest.raises(MemoryError, match="GPU ran out of memory") as caught:
        model.fit(X, y)
    assert (caught.tb is not None, card.bytes_in_use) == (True, in_use)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("precision", "dtype", "call"),
    [
        (None, np.float64, (70, 1)),
        ("float32", np.float32, (68, 0)),
        ("tf32", np.float32, (77, 0)),
        ("bfloat16", np.float32, (68, 14)),
    ],
)
def test_precision_reaches_the_library_and_the_model_moves_to_a_cpu(
    card, all_large, jit, precision, dtype, call
):
    model = classifier(jit, precision=precision).fit(X, y)
    calls = {(call.compute_type, call.operand_type) for call in card.library_calls}
    assert (calls, model.coefs_[0].dtype) == ({call} if jit else set(), dtype)
    assert_allclose(
        model.predict_proba(X), model.set_params(backend="cpu").predict_proba(X), atol=0.01
    )


def test_the_textbook_view(gpu, jit):
    on_host, on_gpu = (
        Network([4, 5, 3], random_state=0),
        Network([4, 5, 3], backend="cuda", jit=jit, random_state=0),
    )
    Y = np.eye(3)[y]
    assert_allclose(on_gpu.deltas(X, Y)[0], on_host.deltas(X, Y)[0])
    assert_allclose(on_gpu.activations(X)[1], on_host.activations(X)[1])
    assert check_gradients(on_gpu, X, Y).relative_error < 1e-8


@pytest.mark.parametrize("library_weights", [0, launches.LIBRARY_WEIGHTS])
def test_an_ensemble_takes_the_launches_of_one_network(card, monkeypatch, jit, library_weights):
    monkeypatch.setattr(launches, "LIBRARY_WEIGHTS", library_weights)
    classifier(jit).fit(X, y)  # A program's first use takes a trial step.
    card.clear()
    classifier(jit).fit(X, y)
    alone = card.counts()["graphs"]
    card.clear()
    model = classifier(jit).set_params(n_ensemble=4).fit(X, y)
    assert (card.counts()["graphs"], card.uploads.count(X.nbytes)) == (alone, 1)
    for member in model.estimators_:
        assert (member.coefs_[0] == clone(member).fit(X, y).coefs_[0]).all()

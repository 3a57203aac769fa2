"""Any array argument may be on a GPU, and gives the result that it gives on the host."""

import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import get_scorer

from ann_accel import (
    EpochCallback,
    LossCurveDisplay,
    MLPClassifier,
    MLPRegressor,
    Network,
    Perceptron,
    RNNClassifier,
    TabularClassifier,
    check_gradients,
    load,
)
from ann_accel.data import matrices, resident

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(24, 4))
y = X[:, :3].argmax(axis=1)
WEIGHTS = 1.0 + y
ONE_HOT = np.eye(3)[y]
GAPS = np.where(X > 1.2, np.nan, X)
COUNTS = (abs(X) * 3).astype(np.int32)
BACKENDS = ["cpu", "cuda", "cuda:1"]


class Foreign:
    """An array of another library, whose values are still pending on that library's stream."""

    def __init__(self, array, stream):
        self._array, self._stream = array, stream
        self.shape, self.ndim = array.shape, array.ndim

    def __len__(self):
        return self.shape[0]

    def _get(self):
        with self._array.device, self._stream:
            return self._array.get()


class Interface(Foreign):
    """Offers only the CUDA array interface."""

    @property
    def __cuda_array_interface__(self):
        with self._array.device, self._stream:
            return self._array.__cuda_array_interface__


class OldDLPack(Foreign):
    """Offers only DLPack, from before it could copy to the host."""

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        with self._array.device, self._stream:
            return self._array.__dlpack__(stream=stream)


class Torch(OldDLPack):
    """Refuses what a PyTorch tensor refuses. Its CUDA array interface names no stream."""

    dtype = property(lambda self: f"torch.{self._array.dtype}")

    def __init__(self, array, stream, requires_grad=True):
        super().__init__(array, stream)
        self.requires_grad = requires_grad and array.dtype.kind == "f"

    def detach(self):
        return type(self)(self._array, self._stream, requires_grad=False)

    def cpu(self):
        assert not self.requires_grad
        return self._get()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")

    @property
    def __cuda_array_interface__(self):
        if self.requires_grad:
            raise RuntimeError("Can't get __cuda_array_interface__ on Variable that requires grad.")
        return self._array.__cuda_array_interface__ | {"version": 2, "stream": None}

    def __dlpack__(self, *, stream=-1, max_version=None, dl_device=None, copy=None):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        if self._array.device != sys.modules["cupy"].cuda.Device():
            raise BufferError("Can't export tensors on a different CUDA device index.")
        return self._get().__dlpack__() if dl_device else super().__dlpack__(stream)


class OldTorch(Torch):
    """PyTorch before 2.9."""

    __dlpack__ = OldDLPack.__dlpack__


class NarrowTorch(Torch):
    """A bfloat16 tensor, which neither NumPy nor a plain CuPy can take as it is."""

    dtype = "torch.bfloat16"

    def double(self):
        return Torch(self._array, self._stream, self.requires_grad)

    def cpu(self, **keywords):
        raise TypeError("Got unsupported ScalarType BFloat16")

    __dlpack__ = cpu


class Jax(OldDLPack, Interface):
    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._get(), dtype)


class ShardedJax(Jax):
    """Lies on several cards, so it can only be gathered on the host."""

    @property
    def __cuda_array_interface__(self):
        raise ValueError("__cuda_array_interface__() is supported only for unsharded arrays.")

    def __dlpack_device__(self):
        raise BufferError("__dlpack__ only supported for unsharded arrays.")


class Cards:
    """Puts arrays on a card. Each is zero until a copy that is queued on a stream has run."""

    def __init__(self, cupy, cleanup):
        self.cupy, self._kept = cupy, []
        self.count = cupy.cuda.runtime.getDeviceCount()
        for card in range(self.count):
            with cupy.cuda.Device(card):
                stream = cupy.cuda.Stream(non_blocking=True).__enter__()
            cleanup.callback(self._leave, card, stream)

    def _leave(self, card, stream):
        with self.cupy.cuda.Device(card) as device:
            stream.__exit__(None, None, None)
            device.synchronize()

    def require(self, backend="cpu", card=0):
        if (card or backend == "cuda:1") and self.count < 2:
            pytest.skip("there is only one card")

    def dense(self, array, card=0, kind=None):
        cuda, array = self.cupy.cuda, np.array(array, order="C")
        with cuda.Device(card):
            with cuda.Stream(non_blocking=True) as upload:
                source, result = map(self.cupy.asarray, (array, np.zeros_like(array)))
                upload.synchronize()
            stream = cuda.Stream(non_blocking=True) if kind else cuda.get_current_stream()
            if array.size:
                result.data.copy_from_device_async(source.data, array.nbytes, stream)
        self._kept += [source, result, upload, stream]
        return kind(result, stream) if kind else result

    def reversed(self, array, card=0):
        """Return a view whose strides are negative, with gaps between its rows."""
        flip = (slice(None, None, -1),) * np.ndim(array)
        if not flip:
            return self.dense(array, card)
        return self.dense(np.repeat(array, 2, axis=0)[flip], card)[flip][::2]

    def fortran(self, array, card=0):
        return self.dense(np.transpose(array), card).T

    def rows(self, array, card=0):
        """Return a list whose first item is still on the host."""
        return [array[0], *self.dense(array[1:], card)]

    def sparse(self, matrix, card=0):
        """Fill in the parts directly, since `cupyx` would compile kernels to check them."""
        import cupyx.scipy.sparse

        result = object.__new__(getattr(cupyx.scipy.sparse, type(matrix).__name__))
        result._shape = matrix.shape
        for name in ("data", "indices", "indptr", "row", "col", "offsets"):
            if hasattr(matrix, name):
                setattr(result, name, self.dense(getattr(matrix, name), card))
        return result

    def putter(self, form, card=0):
        self.require(card=card)
        if isinstance(form, str):
            return lambda array: getattr(self, form)(array, card)
        return lambda array: self.dense(array, card, form)


@pytest.fixture
def cards(gpu):
    with ExitStack() as cleanup:
        yield Cards(gpu, cleanup)


def on(backend):
    return {"backend": backend, "jit": backend != "cpu"}


def mlp(backend, kind=MLPClassifier, **settings):
    defaults = {"hidden_layer_sizes": (5,), "max_iter": 2, "batch_size": 8, "random_state": 0}
    return kind(**defaults | on(backend) | settings)


def saved_and_loaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model"))
        return load(Path(folder, "model"))


# Each of these makes some calls with `put(array)` for its arrays, and returns what they give.


def fit_and_predict(put, backend):
    model = mlp(backend).fit(put(X), put(y), put(WEIGHTS))
    return model.predict_proba(put(X)), model.score(put(X), put(y), put(WEIGHTS))


def other_answers(put, backend):
    model = mlp("cpu").fit(X, y).set_params(**on(backend))
    return model.predict(put(X)), model.hidden_activations(put(X))


def validation_set(put, backend):
    held = {"X_val": put(X[:8]), "y_val": put(y[:8]), "sample_weight_val": put(WEIGHTS[:8])}
    model = mlp(backend, scoring="accuracy").fit(put(X), put(y), put(WEIGHTS), **held)
    return model.validation_scores_, model.validation_loss_curve_


def scorer_function(put, backend):
    def scorer(model, X, y, sample_weight):
        return np.asarray(X).sum() + np.asarray(model.predict_proba(X))[0, 0]

    model = mlp(backend, scoring=scorer, early_stopping=True, validation_fraction=1 / 3)
    return [model.fit(put(X), put(y), put(WEIGHTS)).validation_scores_]


class Monitor(EpochCallback):
    """Scores the training rows as scikit-learn's `ScoringMonitor` does."""

    def on_fit_task_end(self, estimator, context, *, X, y, metadata, fitted_estimator):
        self.function(get_scorer("accuracy")(fitted_estimator, X, y, **metadata))


def callbacks(put, backend):
    scores = []
    scoring = EpochCallback(lambda now: scores.append(now.score(put(X), put(y))))
    mlp(backend).set_callbacks(scoring, Monitor(scores.append)).fit(put(X), put(y), put(WEIGHTS))
    return [scores]


def partial_fit(put, backend):
    model = mlp(backend).partial_fit(put(X), put(y), put(np.array(2.0)), put(np.arange(3)))
    model.partial_fit(put(X), put(y), put(WEIGHTS), [put(label) for label in np.arange(3)])
    return model.coefs_[0], model.classes_


def parameters(put, backend):
    weights = {0: put(np.float64(3)), 2: put(np.float64(0.5))}
    model = mlp(backend, hidden_layer_sizes=put(np.array([5])), class_weight=weights).fit(X, y)
    return saved_and_loaded(model).coefs_[0], model.to_sklearn().hidden_layer_sizes


def checkpoint(put, backend):
    with tempfile.TemporaryDirectory() as folder:
        for each in (put, np.asarray):  # The second call must recognise the first one's file.
            model = mlp(backend, hidden_layer_sizes=each(np.array([5])))
            model.fit(each(X), each(y), each(WEIGHTS), checkpoint=Path(folder, "fit"))
    return model.coefs_


def assigned_weights(put, backend):
    model = mlp("cpu", warm_start=True).fit(X, y).set_params(**on(backend))
    model.coefs_[0], model.intercepts_ = put(model.coefs_[0]), [*map(put, model.intercepts_)]
    copies = [each.predict_proba(X) for each in (model.to_sklearn(), saved_and_loaded(model))]
    return *copies, model.predict_proba(X), model.fit(X, y, WEIGHTS).coefs_[0]


def statistics(put, backend):
    model = mlp(backend, MLPRegressor, missing="median", standardize=True)
    model.fit(put(GAPS), put(X[:, :2]))
    return model.predict(put(GAPS)), model.score(put(GAPS), put(X[:, :2]), put(WEIGHTS))


def ensemble(put, backend):
    """Integers need no check of their values, so only a deliberate wait makes them ready."""
    model = mlp(backend, n_ensemble=2).fit(put(COUNTS), y)
    return [member.coefs_[0] for member in model.estimators_]


def dropped_rows(put, backend):
    """The members' threads read a copy of the complete rows."""
    with pytest.warns(UserWarning, match="left out"):
        model = mlp(backend, n_ensemble=2, missing="drop").fit(put(GAPS), y)
    return [member.coefs_[0] for member in model.estimators_]


def gradients(put, backend):
    model = mlp("cpu").fit(X, y).set_params(backend=backend, jit=False)
    check = check_gradients(model, put(X), put(y), sample_weight=put(WEIGHTS), max_parameters=1)
    return check.relative_error < 1e-7, check.n_checked


def network(put, backend):
    drawn = Network(put(np.array([4, 5, 3])), random_state=0)
    net = Network([put(theta) for theta in drawn.thetas], **on(backend))
    net.thetas[0] = put(2 * net.thetas[0])
    return net.cost(put(X), put(ONE_HOT)), net.gradient(put(X), put(ONE_HOT))[0]


def perceptron(put, backend):
    model = Perceptron(max_iter=2, **on(backend))
    model.fit(put(X), put(y), put(X[:3]), put(X[0, :3]), put(WEIGHTS))
    model.coef_, model.intercept_ = put(model.coef_), put(model.intercept_)
    sums = model.decision_function(put(X))
    return sums, model.partial_fit(put(X), put(y), put(np.arange(3)), put(WEIGHTS)).coef_


def sequence_block(put, backend):
    steps, labels = put(X.reshape(8, 3, 4)), put(y.reshape(8, 3))
    model = mlp(backend, RNNClassifier).fit(steps, labels, put(WEIGHTS[:8]))
    return model.predict_proba(steps), model.score(steps, labels)


def sequence_list(put, backend):
    cuts = [1, 4, 6, 10, 13, 18, 20]
    steps, labels, weights = ([*map(put, np.split(array, cuts))] for array in (X, y, WEIGHTS))
    model = mlp(backend, RNNClassifier).fit(steps, labels, weights)
    mixed = [X[:1], *steps[1:]]
    return *model.predict_proba(steps), model.score(mixed, labels, weights)


def table(put, backend):
    """A table is read on the host under every backend."""
    listed = put(np.array([True, False, False, False]))
    model = TabularClassifier(categorical_features=listed, n_ensemble=1, max_iter=1, random_state=0)
    held = {"X_val": put(COUNTS), "y_val": put(y), "sample_weight_val": put(WEIGHTS)}
    model.set_params(jit=False).fit(put(COUNTS), put(y), put(WEIGHTS), **held)
    return saved_and_loaded(model).predict_proba(put(COUNTS)), model.score(put(COUNTS), put(y))


def plot(put, backend):
    from matplotlib.figure import Figure

    display = LossCurveDisplay(loss=put(WEIGHTS), validation_loss=put(WEIGHTS[:3]))
    return [line.get_ydata() for line in display.plot(Figure().subplots()).lines_]


ON_ANY_BACKEND = [
    *(other_answers, validation_set, scorer_function, callbacks, partial_fit, parameters),
    *(checkpoint, assigned_weights, statistics, ensemble, network, perceptron),
    *(dropped_rows, sequence_block, sequence_list),
]
CALLS = [(calls, backend) for calls in ON_ANY_BACKEND for backend in BACKENDS]
CALLS += [(calls, "cpu") for calls in (gradients, table, plot)]


@cache
def on_the_host(calls):
    return calls(lambda array: array.copy(), "cpu")


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_allclose(resident.to_host(result), wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("form", "card"), [("dense", 0), (Torch, 1)])
@pytest.mark.parametrize(("calls", "backend"), CALLS)
def test_every_array_argument(cards, calls, backend, form, card):
    cards.require(backend)
    assert_same(calls(cards.putter(form, card), backend), on_the_host(calls))


FOREIGN = [Interface, OldDLPack, Torch, OldTorch, NarrowTorch, Jax]


@pytest.mark.parametrize("card", [0, 1])
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("form", ["dense", "reversed", "fortran", "rows", *FOREIGN, ShardedJax])
def test_every_form_of_array(cards, form, backend, card):
    assert_same(fit_and_predict(cards.putter(form, card), backend), on_the_host(fit_and_predict))


def test_a_stream_that_was_chosen_with_use_stays_current(gpu):
    """CuPy forgets such a stream at the end of any other stream's `with` block."""
    before, stream = gpu.cuda.get_current_stream(), gpu.cuda.Stream(non_blocking=True).use()
    try:
        assert_same(fit_and_predict(gpu.asarray, "cuda"), on_the_host(fit_and_predict))
        assert gpu.cuda.get_current_stream() == stream
    finally:
        before.use()


@pytest.mark.parametrize("calls", [statistics, network, perceptron, sequence_block, table])
def test_lists_of_rows(cards, calls):
    assert_same(calls(cards.rows, "cpu"), on_the_host(calls))


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_broadcast_arrays(cards, backend):
    def results(xp, put):
        rows, weight = xp.broadcast_to(put(X[0]), X.shape), xp.broadcast_to(put(2.0), y.shape)
        return mlp(backend).fit(rows, y, weight).coefs_

    assert_same(results(cards.cupy, cards.dense), results(np, np.array))


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.float32])
def test_dtypes(cards, dtype, backend):
    data = [array.astype(dtype) for array in (COUNTS, y, WEIGHTS)]
    model, expected = mlp(backend).fit(*map(cards.dense, data)), mlp(backend).fit(*data)
    assert_array_equal(model.coefs_[0], expected.coefs_[0], strict=True)
    assert_array_equal(model.classes_, expected.classes_, strict=True)


def test_bfloat16_is_read_as_float64(cards):
    data = [a.astype(pytest.importorskip("ml_dtypes").bfloat16) for a in (X, y, WEIGHTS)]
    expected = mlp("cpu").fit(*(array.astype(np.float64) for array in data))
    assert_same(mlp("cpu").fit(*map(cards.dense, data)).coefs_, expected.coefs_)


@pytest.mark.parametrize(
    ("form", "backend", "card"),
    [
        *((f"{name}_matrix", "cpu", 0) for name in ("csr", "csc", "coo", "dia")),
        ("csr_array", "cpu", 1),
        ("csr_matrix", "cuda", 0),
    ],
)
def test_sparse_matrices(cards, form, backend, card):
    def results(put):
        rows, labels = (put(getattr(scipy.sparse, form)(a)) for a in (X * (X > 0), ONE_HOT))
        model = mlp(backend).fit(rows, labels)
        linear = Perceptron(max_iter=2, jit=False).fit(rows, y)
        cost = Network([4, 3], random_state=0).cost(rows, labels)
        marks = model.predict(rows).toarray()
        return model.coefs_[0], marks, model.score(rows, labels), linear.coef_, cost

    assert_same(results(cards.putter("sparse", card)), results(lambda matrix: matrix))


def spoiled(value, dtype=np.float64):
    matrix = X.astype(dtype)
    matrix[17, 2] = value
    return matrix


@pytest.mark.parametrize("form", ["dense", "reversed", Torch])
@pytest.mark.parametrize(
    ("matrix", "settings"),
    [
        (spoiled(np.nan), {}),
        (spoiled(-np.inf, np.float32), {}),
        (np.where(X > 2, np.inf, spoiled(np.nan)), {"missing": "mean"}),
        (spoiled(-1e300), {"precision": "float32"}),
        (X[:, 0], {}),
        (X[:, :0], {}),
        (X.reshape(24, 2, 2), {}),
        (np.array(1.0), {}),
    ],
)
def test_bad_input_gets_the_same_error(cards, form, matrix, settings):
    messages = []
    for given in (matrix, cards.putter(form)(matrix)):
        with pytest.raises(ValueError, match=r"contains|large|Expected 2D|0 feature|dim 3") as info:
            mlp("cuda", **settings).fit(given, y)
        messages.append(str(info.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("form", ["dense", "reversed", "fortran"])
@pytest.mark.parametrize("shape", [(1, 1), (700, 3), (3, 700), (601, 503)])
def test_the_check_of_values_reads_every_number(cards, form, shape):
    for place in (0, np.prod(shape) // 2, -1):
        matrix = np.full(shape, 0.5, np.float32)
        matrix.flat[place] = -3.0
        assert resident.largest_magnitude(cards.putter(form)(matrix)) == 3.0


@pytest.mark.parametrize(("matrix", "allow_nan"), [(np.full((3, 2), 1e308), False), (GAPS, True)])
def test_values_that_spoil_a_sum_pass_on_the_gpu(cards, matrix, allow_nan):
    assert matrices.is_surely_finite(cards.dense(matrix), allow_nan)


@pytest.mark.parametrize("form", ["dense", "reversed", "fortran", *FOREIGN])
def test_a_fit_neither_copies_nor_downloads_features(cards, monkeypatch, form):
    given = cards.putter(form)(X)
    address = getattr(given, "_array", given).data.ptr
    assert matrices.as_matrix(given, resident=True).data.ptr == address
    monkeypatch.setattr(resident, "_downloaded", lambda _: pytest.fail("X was downloaded."))
    assert_same(mlp("cuda").fit(given, y, WEIGHTS).coefs_, mlp("cpu").fit(X, y, WEIGHTS).coefs_)


@pytest.mark.parametrize("form", [Torch, OldTorch, Jax, ShardedJax])
def test_the_cpu_reads_pytorch_and_jax_without_cupy(cards, monkeypatch, form):
    data = [cards.dense(array, kind=form) for array in (X, y, WEIGHTS)]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        model = mlp("cpu").fit(*data)
    assert_same(model.coefs_, mlp("cpu").fit(X, y, WEIGHTS).coefs_)


def test_an_array_that_only_cupy_can_read_says_so(cards, monkeypatch):
    given = cards.dense(X, kind=Interface)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        with pytest.raises(TypeError, match="Install CuPy, or pass a NumPy array"):
            mlp("cpu").fit(given, y)

"""CUDA compiles by default, checks what it has compiled, and runs eagerly where that fails."""

import ctypes
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ann_accel import MLPRegressor, Perceptron, RNNRegressor
from ann_accel.backends.cuda import checks, cublas
from ann_accel.training import executor

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.usefixtures("gpu", "unchecked"),
]
X = np.random.default_rng(0).normal(size=(60, 4))
y = X[:, 0] - X[:, 1]
SMALL = {"hidden_layer_sizes": 8, "batch_size": 16, "max_iter": 3, "random_state": 0}


def regressor(**settings):
    return MLPRegressor(**SMALL | {"backend": "cuda"} | settings)


def assert_fits_as_on_the_cpu(model, tolerance=1e-10):
    expected = MLPRegressor(**model.get_params() | {"backend": "cpu", "jit": False}).fit(X, y)
    networks = [getattr(each, "estimators_", [each]) for each in (model.fit(X, y), expected)]
    for ours, theirs in zip(*networks, strict=True):
        assert_allclose(ours.coefs_[0], theirs.coefs_[0], atol=tolerance)
        assert ours._resume.optimizer.updates == theirs._resume.optimizer.updates


def test_training_and_prediction_are_compiled_by_default(card):
    model = regressor().fit(X, y)
    assert card.counts()["graphs"] >= model.n_iter_
    card.clear()
    model.predict(X)
    assert card.counts()["graphs"] >= 1


def test_a_very_wide_recurrent_network_stays_eager(card, monkeypatch):
    monkeypatch.setattr(executor, "MOST_RECURRENT_WEIGHTS", 10)
    RNNRegressor(**SMALL, backend="cuda").fit(X.reshape(20, 3, 4), y[:20])
    assert card.counts()["graphs"] == 0


def test_a_program_is_checked_once_on_each_gpu(card, monkeypatch):
    trials, measure = [], checks.relative_error
    monkeypatch.setattr(checks, "relative_error", lambda *a: trials.append(0) or measure(*a))
    counts = []
    for backend in ("cuda", "cuda", "cuda:1"):
        regressor(backend=backend).fit(X, y)
        counts.append(len(trials))
    assert counts == [1, 1, 2]


FAULTS = {
    "a wrong update": (lambda source: source.replace("sqrt(", "fabs("), "failed its check"),
    "a wrong activation": (
        lambda source: re.sub(r"(real v\d+ = v\d+) <", r"\1 >", source),
        "failed its check",
    ),
    "a kernel that does nothing": (
        lambda source: source.replace("threadIdx.x;", "threadIdx.x; return;"),
        "failed its check",
    ),
    "no compiling": (lambda source: source + "not C", "not"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_never_used(edit_kernels, fault):
    edit, cause = FAULTS[fault]
    edit_kernels(edit)
    with pytest.warns(RuntimeWarning, match=f"(?s)CUDA runs eagerly.*{cause}"):
        assert_fits_as_on_the_cpu(regressor())
    with pytest.raises(Exception, match=cause):
        regressor(jit=True).fit(X, y)


def test_an_ensemble_with_a_wrong_kernel_runs_eagerly(edit_kernels):
    edit_kernels(FAULTS["a wrong update"][0])
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert_fits_as_on_the_cpu(regressor(n_ensemble=3, early_stopping=True))


def test_the_perceptrons_kernel_is_checked_too(edit_kernels):
    edit_kernels(lambda source: source.replace("<=", ">"))
    with pytest.warns(RuntimeWarning, match="failed its check"):
        model = Perceptron(backend="cuda").fit(X, y > 0)
    assert_allclose(model.coef_, Perceptron(jit=False).fit(X, y > 0).coef_)
    with pytest.raises(RuntimeError, match="failed its check"):
        Perceptron(backend="cuda", jit=True).fit(X, y > 0)


@pytest.mark.parametrize("n_ensemble", [1, 2])
@pytest.mark.parametrize("after_the_check", [False, True])
def test_a_capture_that_fails(card, after_the_check, n_ensemble):
    if after_the_check:
        regressor().fit(X, y)
    card.captures_fail = True
    with pytest.warns(RuntimeWarning, match="Capturing a CUDA graph failed"):
        assert_fits_as_on_the_cpu(regressor(n_ensemble=n_ensemble))
    with pytest.raises(RuntimeError, match="Capturing a CUDA graph failed"):
        regressor(jit=True, n_ensemble=n_ensemble).fit(X, y)


def test_every_library_product_is_warmed_up_before_its_capture(card, all_large):
    regressor(precision="bfloat16").fit(X, y)
    warmed = set()
    for call in card.library_calls:
        assert not call.captured or call[:-1] in warmed
        warmed.add(call[:-1])
    assert any(call.captured and call.epilogue == 6 for call in card.library_calls)


@pytest.mark.parametrize("refusal", ["refuses_epilogues", "refuses_bfloat16_results"])
@pytest.mark.parametrize("status", [0, 15])
def test_a_library_that_cannot_fuse_is_asked_for_plain_products(card, all_large, refusal, status):
    setattr(card, refusal, True)
    card.refusal_status = status
    assert_fits_as_on_the_cpu(regressor(precision="bfloat16"), tolerance=5e-3)
    assert {(call.epilogue, call.result_type) for call in card.library_calls} == {(1, 0)}


@pytest.mark.parametrize("activation", ["relu", "logistic"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_first_layer_that_gets_no_gradient_is_noticed(
    all_large, monkeypatch, precision, activation
):
    prepare = cublas.Multiplier.prepare

    def zeroing(multiplier, product):
        operation, factor, *rest = prepare(multiplier, product)
        is_first_gradient = product.a.transposed and product.result.height == X.shape[1]
        return operation, ctypes.byref(ctypes.c_float(0)) if is_first_gradient else factor, *rest

    monkeypatch.setattr(cublas.Multiplier, "prepare", zeroing)
    model = regressor(hidden_layer_sizes=(40, 40), activation=activation, precision=precision)
    with pytest.raises(RuntimeError, match="failed its check"):
        model.set_params(jit=True).fit(X, y)


def test_a_capture_is_tried_again_after_a_failure(card):
    card.captures_fail = True
    with pytest.warns(RuntimeWarning, match="Capturing"):
        regressor().fit(X, y)
    card.captures_fail = False
    assert_fits_as_on_the_cpu(regressor(jit=True))
